"""Takes one request's groups into the run: all of them, or none."""

import asyncio
from collections.abc import Sequence

from rolloutd.buffer.loop.scheduler import Scheduler
from rolloutd.buffer.puts.checks import check_group
from rolloutd.buffer.puts.image_checks import check_images, has_images
from rolloutd.buffer.puts.turns import add_messages, lacks_messages
from rolloutd.buffer.rules import admission, puts
from rolloutd.buffer.rules.plan import plan_batch
from rolloutd.buffer.state.records import Receipt
from rolloutd.buffer.state.status import Status
from rolloutd.chat import TurnReader
from rolloutd.core import limits
from rolloutd.core.group import wire_status
from rolloutd.errors import BufferFull, InvalidRequest, LimitExceeded, Unavailable
from rolloutd.model.files import ModelFiles
from rolloutd.plugins.pool import PluginError, PluginPool
from rolloutd.v1 import buffer_pb2 as pb
from rolloutd.v1.rollout_pb2 import Group

_MAX_ID_LENGTH = 200
_TURN_WAIT_S = 1.0


class PutReceiver:
    def __init__(self, scheduler: Scheduler, model: ModelFiles, filters: PluginPool) -> None:
        self._scheduler = scheduler
        self._ledger = scheduler.ledger
        self._model = model
        self._filters = filters
        self._readers: dict[str, TurnReader] = {}  # By task.

    async def put(self, request: pb.PutGroupsRequest, wait_s: float) -> pb.PutGroupsResponse:
        """Waits for room for `wait_s`, and at most for `stall_timeout_s`."""
        ledger, mailbox, clock = self._ledger, self._scheduler.mailbox, self._scheduler.clock
        request_id, groups = request.request_id, request.groups
        began = clock()
        self._check(request_id, groups)
        await self._check_images(groups)
        await self._add_messages(groups)
        verdicts, task_names = await self._filter(groups), {group.task_name for group in groups}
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
            if full():
                return None
            receipt = puts.add(ledger, groups, verdicts, clock())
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

    async def _follow(self, earlier_id: str, wait_s: float) -> None:
        def is_in() -> bool:
            return earlier_id in self._ledger.receipts

        if not (is_in() or await self._scheduler.mailbox.until(is_in, wait_s)):
            raise Unavailable(f"the request {earlier_id!r:.200} has not been added yet")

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

    async def _check_images(self, groups: Sequence[Group]) -> None:
        for place, group in enumerate(groups):
            try:
                if has_images(group):
                    await asyncio.to_thread(check_images, group, self._model.vision)
            except ValueError as error:
                raise InvalidRequest(f"group {place}: {error}") from None

    async def _add_messages(self, groups: Sequence[Group]) -> None:
        for group in groups:
            if not any(rollout.response for rollout in group.rollouts):
                continue
            if (name := group.task_name) not in self._readers:
                dataset = self._ledger.config.task_by_name[name].dataset
                reader = await asyncio.to_thread(TurnReader, self._model, dataset, dataset.tools)
                self._readers[name] = reader
            reader = self._readers[name]
            if any(lacks_messages(rollout, reader) for rollout in group.rollouts):
                await asyncio.to_thread(add_messages, group, reader)

    async def _filter(self, groups: Sequence[Group]) -> list[puts.Verdict]:
        tasks, kept = self._ledger.config.task_by_name, puts.Verdict(Status.COMPLETED)

        async def verdict(group: Group) -> puts.Verdict:
            name = group.task_name
            try:
                keeps = tasks[name].filter.is_none or await self._filters.keep(name, group)
            except PluginError as error:
                return puts.Verdict(Status.FAILED, str(error))
            return kept if keeps else puts.Verdict(Status.FILTERED)

        if all(tasks[group.task_name].filter.is_none for group in groups):
            return [kept] * len(groups)
        return await asyncio.gather(*map(verdict, groups))


def _response(receipt: Receipt, *, replayed: bool) -> pb.PutGroupsResponse:
    statuses = map(wire_status, receipt.statuses)
    return pb.PutGroupsResponse(group_ids=receipt.group_ids, statuses=statuses, replayed=replayed)
