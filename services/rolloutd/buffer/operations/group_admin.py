"""Finds groups in the live run, reads them, and requeues or deletes them for an operator."""

from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from rolloutd.buffer.loop.scheduler import Scheduler
from rolloutd.buffer.operations.describe import describe_group
from rolloutd.buffer.operations.reading import SerializedGroups, read_groups
from rolloutd.buffer.query.groups import find_ids, record_getter, select
from rolloutd.buffer.query.syntax import FIELDS, Query, parse_order
from rolloutd.buffer.rules import edits, rejected
from rolloutd.buffer.state.records import GroupRecord
from rolloutd.buffer.store import codec
from rolloutd.buffer.store.connection import StoreError
from rolloutd.errors import NotFound
from rolloutd.v1 import buffer_pb2, rollout_pb2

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

    async def find(self, query: Query, order: str = "group_id") -> list[int]:
        groups, next_step = self._ledger.groups, self._ledger.run.next_step
        return await find_ids(groups, query, parse_order(order, FIELDS), next_step)

    async def summaries(self, group_ids: Sequence[int]) -> list[buffer_pb2.GroupSummary]:
        records = filter(None, map(self._ledger.groups.get, group_ids))
        return [describe_group(record, self._ledger.run.next_step) for record in records]

    async def read(self, group_id: int) -> tuple[buffer_pb2.GroupSummary, rollout_pb2.Group]:
        """A running group may move on between the reads of its record and of its tokens."""
        for _ in range(_READ_TRIES):
            records = await self._store.reader.groups([group_id])
            if not records:
                raise NotFound(f"the buffer holds no group {group_id}. {self._why_gone(group_id)}")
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

    async def edit(self, query: Query, action: edits.Action, *, dry_run: bool) -> EditCounts:
        ledger, group_ids = self._ledger, await self.find(query)
        clock, void = self._scheduler.clock, self._scheduler.fleet.void_lease
        edited = EditCounts(matched=len(group_ids))

        def change() -> Iterator[None]:
            getter = record_getter(ledger.run.next_step)  # The run has moved on meanwhile.
            for group_id in group_ids:
                group = ledger.groups.get(group_id)
                if group and select(query, [group], getter) and edits.allows(group, action):
                    edited.changed += 1
                    if not dry_run:
                        edits.edit(ledger, group, action, clock(), void)
                yield

        await self._scheduler.mailbox.apply(change)
        return edited

    def _why_gone(self, group_id: int) -> str:
        if group_id > (last := self._ledger.run.last_group_id):
            return f"The run has made {last} so far."
        return (
            f"It keeps only its newest {self._ledger.config.production.retain_batches} batches "
            f"(retain_batches), and each task's newest {rejected.GROUPS_KEPT} failed, "
            "filtered and dropped groups. A reset, a resume or a delete removes groups too."
        )
