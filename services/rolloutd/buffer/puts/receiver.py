"""Takes one request's groups into the run: all of them, or none."""

from rolloutd.buffer.loop.scheduler import Scheduler
from rolloutd.buffer.puts.preparer import Preparer
from rolloutd.buffer.rules import admission, puts
from rolloutd.buffer.rules.plan import plan_batch
from rolloutd.buffer.state.records import Receipt
from rolloutd.core.group import wire_status
from rolloutd.errors import BufferFull, Unavailable
from rolloutd.v1 import buffer_pb2 as pb

_TURN_WAIT_S = 1.0


class PutReceiver:
    def __init__(self, scheduler: Scheduler, preparer: Preparer) -> None:
        self._scheduler = scheduler
        self._ledger = scheduler.ledger
        self._preparer = preparer

    async def put(self, request: pb.PutGroupsRequest, wait_s: float) -> pb.PutGroupsResponse:
        """Waits for room for `wait_s`, and at most for `stall_timeout_s`."""
        ledger, mailbox, clock = self._ledger, self._scheduler.mailbox, self._scheduler.clock
        began, sweeper = clock(), self._scheduler.sweeper
        if request.staged:
            prepared, pieces = self._preparer.read_staged(request.staged), puts.PiecesByKey()
            if prepared.ticket == sweeper.staging.ticket:
                await self._scheduler.store.pieces.check(prepared.groups)
        else:
            prepared, pieces = await self._preparer.prepare(request.request_id, request.groups)
        request_id, task_names = prepared.request_id, {one.task_name for one in prepared.groups}
        stall_s = max((ledger.settings(name).stall_timeout_s for name in task_names), default=0)
        deadline = began + min(wait_s, stall_s)
        if request.after_request_id:
            await self._follow(request.after_request_id, min(_TURN_WAIT_S, deadline - clock()))

        def full() -> list[str]:
            plan = plan_batch(ledger)
            return [
                name for name in task_names if not admission.has_room_for_puts(ledger, plan, name)
            ]

        def add() -> pb.PutGroupsResponse | None:
            if request_id in ledger.receipts:
                return _response(ledger.receipts[request_id], replayed=True)
            if request.staged and prepared.ticket != sweeper.staging.ticket:
                raise Unavailable("the staged tokens are no longer kept")
            puts.check_sizes(ledger, prepared.groups)
            if full():
                return None
            receipt = puts.add(ledger, prepared.groups, pieces, clock())
            if request_id:
                ledger.put_receipt(request_id, receipt)
            self._scheduler.note_progress()
            return _response(receipt, replayed=False)

        while (response := await mailbox.apply(add)) is None:
            if clock() >= deadline or not await mailbox.until(
                lambda: not full(), deadline - clock()
            ):
                cause = "Redis is full" if ledger.redis_full else "it is at max_buffered_batches"
                raise BufferFull(f"task {', '.join(full() or task_names)} has no room, as {cause}")
        if not response.replayed:  # The rest of a repeated put would be staged for nothing.
            response.ticket = sweeper.staging.ticket
        return response

    async def _follow(self, earlier_id: str, wait_s: float) -> None:
        def is_in() -> bool:
            return earlier_id in self._ledger.receipts

        if not (is_in() or await self._scheduler.mailbox.until(is_in, wait_s)):
            raise Unavailable(f"the request {earlier_id!r:.200} has not been added yet")


def _response(receipt: Receipt, *, replayed: bool) -> pb.PutGroupsResponse:
    statuses = map(wire_status, receipt.statuses)
    return pb.PutGroupsResponse(group_ids=receipt.group_ids, statuses=statuses, replayed=replayed)
