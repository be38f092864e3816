"""The messages of one QueryGroups call: the total, then summaries or whole groups."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing

from rolloutd.buffer.api.grpc.group_stream import group_messages
from rolloutd.buffer.leadership import Term
from rolloutd.buffer.query.syntax import parse_json
from rolloutd.buffer.state.records import GroupRecord
from rolloutd.buffer.store import codec
from rolloutd.v1 import buffer_pb2 as pb

_GROUPS_A_MESSAGE = 500


async def query_stream(term: Term, request: pb.QueryGroupsRequest) -> AsyncGenerator[bytes]:
    ids = await term.group_admin.find(parse_json(request.where_json))
    yield pb.QueryGroupsResponse(total=len(ids)).SerializeToString()
    page = ids[request.offset :][: request.limit if request.HasField("limit") else None]
    for start in range(0, len(page), _GROUPS_A_MESSAGE):
        part = page[start : start + _GROUPS_A_MESSAGE]
        if request.whole:
            async with aclosing(_whole_groups(term, part)) as messages:
                async for message in messages:
                    yield message
        else:
            summaries = pb.GroupSummaries(groups=await term.group_admin.summaries(part))
            yield pb.QueryGroupsResponse(summaries=summaries).SerializeToString()


async def _whole_groups(term: Term, group_ids: list[int]) -> AsyncGenerator[bytes]:
    store, ledger = term.scheduler.store, term.scheduler.ledger

    def serialize(record: GroupRecord, payloads: Mapping[str, bytes]) -> list[bytes]:
        """A group that has moved on since its record was read is sent as it is now."""
        for candidate in record, ledger.groups.get(record.group_id):
            if candidate and candidate.payloads <= payloads.keys():
                trainable_from = ledger.trainable_from(candidate)
                return codec.serialized(candidate, payloads, ledger.run.next_step, trainable_from)
        return []

    records = await store.reader.groups(group_ids)
    async with aclosing(group_messages(store.payloads, records, serialize)) as messages:
        async for message in messages:
            yield message
