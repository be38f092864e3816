"""The facade for what every buffer process does, whether it leads or stands by."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from rolloutd.buffer.operations.reading import SerializedGroups, read_groups
from rolloutd.buffer.puts.preparer import Preparer
from rolloutd.buffer.state.records import BatchRecord, GroupRecord
from rolloutd.buffer.state.status import Status
from rolloutd.buffer.store import codec
from rolloutd.buffer.store.store import Store
from rolloutd.errors import InvalidRequest, Unavailable
from rolloutd.v1 import buffer_pb2 as pb

_PART_BYTES, _PART_GROUPS = 4 << 20, 1_000


def parts_of(batch: BatchRecord, groups: Sequence[GroupRecord]) -> Iterator[pb.ReadBatchRequest]:
    """What the leader sends in place of these groups, for any replica to serve."""
    for some in codec.in_parts(groups, _PART_BYTES, _PART_GROUPS):
        ids = [group.group_id for group in some]
        yield pb.ReadBatchRequest(
            train_step=batch.train_step, taken_at=batch.taken_at, group_ids=ids
        )


class Replica:
    """It holds no lease, so it writes only pieces, and never a record."""

    def __init__(self, store: Store, preparer: Preparer) -> None:
        self.pieces = store.pieces
        self._reader = store.reader
        self._preparer = preparer

    async def stage(self, request: pb.StageGroupsRequest) -> pb.StageGroupsResponse:
        return await self._preparer.stage(request, self.pieces)

    async def open_part(self, part: pb.ReadBatchRequest) -> AsyncGenerator[SerializedGroups]:
        records = await self._reader.groups(part.group_ids)
        # The batch is read last. If it is still there, its groups had not changed.
        batch = await self._reader.batch(part.train_step)
        if not batch or batch.taken_at != part.taken_at:
            raise Unavailable(f"Redis no longer holds this batch {part.train_step}")
        if not set(part.group_ids).issubset(batch.group_ids):
            raise InvalidRequest(f"these groups are not all in batch {part.train_step}")
        if len(records) < len(part.group_ids):
            raise Unavailable(f"Redis has lost groups of batch {part.train_step}")
        records = [replace(record, status=Status.COMPLETED) for record in records]
        return read_groups(self.pieces, records, partial(codec.as_delivered, batch))
