"""Takes one request's groups into the run: all of them, or none."""

import asyncio
from collections.abc import Sequence

from rolloutd import limits
from rolloutd.buffer.intake.checks import check_group
from rolloutd.buffer.rules import admission, outside
from rolloutd.buffer.rules.plan import plan_batch
from rolloutd.buffer.rules.records import Receipt
from rolloutd.buffer.scheduler import Scheduler
from rolloutd.errors import BufferFull, InvalidRequest, LimitExceeded
from rolloutd.model_files import ModelFiles
from rolloutd.plugins.pool import PluginError, PluginPool
from rolloutd.v1 import buffer_pb2 as pb
from rolloutd.v1.rollout_pb2 import Group

_MAX_ID_LENGTH = 200


class Intake:
    def __init__(self, scheduler: Scheduler, model: ModelFiles, filters: PluginPool) -> None:
        self._scheduler = scheduler
        self._ledger = scheduler.ledger
        self._model = model
        self._filters = filters

    async def put(
        self, request_id: str, groups: Sequence[Group], wait_s: float
    ) -> pb.PutGroupsResponse:
        """Waits for room for `wait_s`, and at most for `stall_timeout_s`."""
        ledger, mailbox, clock = self._ledger, self._scheduler.mailbox, self._scheduler.clock
        deadline = clock() + min(wait_s, ledger.config.production.stall_timeout_s)
        self._check(request_id, groups)
        verdicts, task_names = await self._filter(groups), {group.task_name for group in groups}

        def full() -> list[str]:
            plan = plan_batch(ledger)
            return [
                name for name in task_names if not admission.has_room_for_puts(ledger, plan, name)
            ]

        def add() -> pb.PutGroupsResponse | None:
            if request_id in ledger.receipts:
                return _response(ledger.receipts[request_id], replayed=True)
            if full():
                return None
            receipt = outside.add(ledger, groups, verdicts, clock())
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
        return response

    def _check(self, request_id: str, groups: Sequence[Group]) -> None:
        if len(request_id) > _MAX_ID_LENGTH:
            raise InvalidRequest(f"request_id has more than {_MAX_ID_LENGTH} characters")
        if len(groups) > limits.BATCH_SIZE:
            raise LimitExceeded(f"{len(groups)} groups are over the limit of {limits.BATCH_SIZE}")
        for place, group in enumerate(groups):
            try:
                check_group(group, self._ledger.config, self._model)
            except ValueError as error:
                raise InvalidRequest(f"group {place}: {error}") from None

    async def _filter(self, groups: Sequence[Group]) -> list[outside.Verdict]:
        tasks = self._ledger.config.task_by_name

        async def verdict(group: Group) -> outside.Verdict:
            try:
                unfiltered = tasks[group.task_name].filter.is_none
                return unfiltered or await self._filters.keep(group.task_name, group)
            except PluginError as error:
                return str(error)

        if all(tasks[group.task_name].filter.is_none for group in groups):
            return [True] * len(groups)
        return await asyncio.gather(*map(verdict, groups))


def _response(receipt: Receipt, *, replayed: bool) -> pb.PutGroupsResponse:
    first, statuses = receipt.first_group_id, [status.value for status in receipt.statuses]
    group_ids = range(first, first + len(statuses))
    return pb.PutGroupsResponse(group_ids=group_ids, statuses=statuses, replayed=replayed)
