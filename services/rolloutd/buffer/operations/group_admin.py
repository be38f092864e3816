"""Finds groups in the live run, reads them, and requeues or deletes them for an operator."""

from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Literal

from rolloutd.buffer.loop.scheduler import Scheduler
from rolloutd.buffer.operations.describe import describe_group
from rolloutd.buffer.operations.reading import SerializedGroups, read_groups
from rolloutd.buffer.query.in_redis import Search, find_ids, plan_search
from rolloutd.buffer.query.syntax import Query
from rolloutd.buffer.rules import lifecycle, undelivered
from rolloutd.buffer.state.records import GroupRecord, Origin
from rolloutd.buffer.state.status import UNDELIVERED, Status
from rolloutd.buffer.store import codec
from rolloutd.buffer.store.connection import StoreError
from rolloutd.errors import NotFound
from rolloutd.v1 import buffer_pb2, rollout_pb2

Action = Literal["requeue", "delete"]

_READ_TRIES = 5


@dataclass
class EditCounts:
    matched: int
    changed: int = 0


class GroupAdmin:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._ledger = scheduler.ledger
        self._store = scheduler.store

    async def find(self, query: Query) -> list[int]:
        return await find_ids(self._store.reader, self._search(query))

    async def summaries(self, group_ids: Sequence[int]) -> list[buffer_pb2.GroupSummary]:
        records = await self._store.reader.groups(group_ids)
        return [describe_group(record, self._ledger.run.next_step) for record in records]

    async def read(self, group_id: int) -> tuple[buffer_pb2.GroupSummary, rollout_pb2.Group]:
        """A running group may move on between the reads of its record and of its tokens."""
        for _ in range(_READ_TRIES):
            records = await self._store.reader.groups([group_id])
            if not records:
                raise NotFound(f"the buffer holds no group {group_id}")
            (payloads,), step = await self._store.payloads.read(records), self._ledger.run.next_step
            if (record := records[0]).payloads <= payloads.keys():
                group = codec.assemble(record, payloads, step, self._ledger.trainable_from(record))
                return describe_group(record, step), group
        raise StoreError(f"the tokens of group {group_id} are not in Redis")

    async def read_whole(self, group_ids: Sequence[int]) -> AsyncGenerator[SerializedGroups]:
        """A group that has moved on since its record was read is given as it is now."""
        ledger = self._ledger

        def serialize(record: GroupRecord, payloads: Mapping[str, bytes]) -> list[bytes]:
            for candidate in record, ledger.groups.get(record.group_id):
                if candidate and candidate.payloads <= payloads.keys():
                    step, trainable_from = ledger.run.next_step, ledger.trainable_from(candidate)
                    return codec.serialized(candidate, payloads, step, trainable_from)
            return []

        records = await self._store.reader.groups(group_ids)
        async with aclosing(read_groups(self._store.payloads, records, serialize)) as parts:
            async for part in parts:
                yield part

    async def edit(self, query: Query, action: Action, *, dry_run: bool) -> EditCounts:
        """Groups in a batch are a stored fact, so they are left alone."""
        ledger, group_ids = self._ledger, await self.find(query)
        edited = EditCounts(matched=len(group_ids))

        def change() -> Iterator[None]:
            search = self._search(query)  # The run has moved on since the ids were found.
            for group_id in group_ids:
                group = ledger.groups.get(group_id)
                if group and search.matches(group) and _allows(group, action):
                    edited.changed += 1
                    if not dry_run:
                        self._edit(group, action)
                yield

        await self._scheduler.mailbox.apply(change)
        return edited

    def _edit(self, group: GroupRecord, action: Action) -> None:
        ledger = self._ledger
        if group.status in UNDELIVERED:
            ledger.task(group.task_name).tally.discarded_tokens += group.tokens
        if group.lease:
            self._scheduler.fleet.void_lease(group)
            group = ledger.put(lifecycle.at_rest(group, self._scheduler.clock()))
        if action == "requeue":
            lifecycle.requeue(ledger, group)
        else:
            undelivered.forget(ledger, group)

    def _search(self, query: Query) -> Search:
        return plan_search(query, self._ledger.task_names, self._ledger.run.next_step)


def _allows(group: GroupRecord, action: Action) -> bool:
    if group.status is Status.ARCHIVED:
        return False
    if action == "requeue":  # A row that could not be read has no prompt.
        return group.origin is Origin.DATASET and group.prompt_tokens > 0
    return group.origin in (Origin.DATASET, Origin.PUT)
