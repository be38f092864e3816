"""Finds groups in the live run, reads them, and requeues or deletes them for an operator."""

from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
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
from rolloutd.errors import NotFound
from rolloutd.v1 import buffer_pb2, rollout_pb2


@dataclass
class Edited:
    dry_run: bool
    matched: int
    changed: int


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
        """A running group is given with all the tokens that its service has stored."""
        if (group := self._ledger.groups.get(group_id)) and group.lease:
            await self._scheduler.catch_up([group])
        with self._scheduler.sweeper.holds.hold():
            if not (records := await self._store.reader.groups([group_id])):
                raise NotFound(f"the buffer holds no group {group_id}. {self._why_gone(group_id)}")
            (pieces,) = await self._store.pieces.read(records)
        whole = rollout_pb2.Group.FromString(b"".join(self._serialize(records[0], pieces)))
        return describe_group(records[0], self._ledger.run.next_step), whole

    async def read_whole(
        self, group_ids: Sequence[int], on_read: Callable[[list[int]], None]
    ) -> AsyncGenerator[SerializedGroups]:
        """`on_read` gets the ids of those that the run still holds."""
        with self._scheduler.sweeper.holds.hold(self._ledger.config.production.stall_timeout_s):
            records = await self._store.reader.groups(group_ids)
            on_read([record.group_id for record in records])
            async with aclosing(read_groups(self._store.pieces, records, self._serialize)) as parts:
                async for part in parts:
                    yield part

    async def edit(self, query: Query, action: edits.Action, *, dry_run: bool) -> Edited:
        ledger, group_ids = self._ledger, await self.find(query)
        clock, void = self._scheduler.clock, self._scheduler.fleet.void_lease
        edited = Edited(dry_run, matched=len(group_ids), changed=0)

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

    def _serialize(self, record: GroupRecord, pieces: Mapping[str, bytes]) -> list[bytes]:
        ledger = self._ledger
        return codec.serialized(record, pieces, ledger.run.next_step, ledger.trainable_from(record))

    def _why_gone(self, group_id: int) -> str:
        if group_id > (last := self._ledger.run.last_group_id):
            return f"The run has made {last} so far."
        return (
            f"It keeps only its newest {self._ledger.config.production.retain_batches} batches "
            f"(retain_batches), and each task's newest {rejected.GROUPS_KEPT} failed, "
            "filtered and dropped groups. A reset, a resume or a delete removes groups too."
        )
