"""The messages of one QueryGroups or Search call."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from rolloutd.buffer.api.grpc.group_stream import Streamed
from rolloutd.buffer.query.groups import only_ids
from rolloutd.buffer.query.past import Past
from rolloutd.buffer.query.syntax import Query, parse_json
from rolloutd.buffer.run import Run
from rolloutd.v1 import buffer_pb2 as pb

_GROUPS_A_MESSAGE = 500
_FOUND_A_MESSAGE = 25
_FOUND_BY_DEFAULT = 20


async def query_stream(
    run: Run, past: Past, request: pb.QueryGroupsRequest
) -> AsyncGenerator[Streamed]:
    query = parse_json(request.where_json)
    ids = await run.groups.find(query, request.order or "group_id")
    yield pb.QueryGroupsResponse(total=len(ids))
    page = ids[request.offset :][: request.limit if request.HasField("limit") else None]
    sent: set[int] = set()
    for start in range(0, len(page), _GROUPS_A_MESSAGE):
        part = page[start : start + _GROUPS_A_MESSAGE]
        if request.whole:
            async with aclosing(run.groups.read_whole(part, on_read=sent.update)) as reads:
                async for groups in reads:
                    yield groups
        else:
            summaries = pb.GroupSummaries(groups=await run.groups.summaries(part))
            yield pb.QueryGroupsResponse(summaries=summaries)
    if request.whole and past.is_kept and (gone := _by_id(query, request) - sent):
        await past.catch_up()
        async for groups in past.whole("group_id", gone, ""):
            yield groups


async def history_stream(past: Past, request: pb.QueryGroupsRequest) -> AsyncGenerator[Streamed]:
    query = parse_json(request.where_json, of_history=True)
    limit, order = request.limit if request.HasField("limit") else None, request.order or "group_id"
    if not request.whole:  # An export lists its groups once, and then reads them in many calls.
        await past.catch_up()
    total, page = await past.summaries(query, request.branch, order, limit, request.offset)
    yield pb.QueryGroupsResponse(total=total)
    if request.whole and (ids := _by_id(query, request)):
        async for groups in past.whole("group_id", ids, request.branch):
            yield groups
        return
    for start in range(0, len(page), _GROUPS_A_MESSAGE):
        part = page[start : start + _GROUPS_A_MESSAGE]
        if request.whole:
            async for groups in past.whole("entry", (one.entry for one in part), request.branch):
                yield groups
        else:
            summaries = pb.GroupSummaries(groups=part)
            yield pb.QueryGroupsResponse(summaries=summaries)


def _by_id(query: Query, request: pb.QueryGroupsRequest) -> frozenset[int]:
    """The ids that `get_groups` asks for. It gets each group once, as it is or as it last ended."""
    return frozenset() if request.offset or request.HasField("limit") else only_ids(query)


async def search_stream(past: Past, request: pb.SearchRequest) -> AsyncGenerator[Streamed]:
    query = parse_json(request.where_json, of_history=True)
    page = (request.limit if request.HasField("limit") else _FOUND_BY_DEFAULT, request.offset)
    found = await past.search(request.text, request.regex, query, request.branch, *page)
    rollouts = found.rollouts[:]
    found.ClearField("rollouts")
    yield found
    for start in range(0, len(rollouts), _FOUND_A_MESSAGE):
        part = rollouts[start : start + _FOUND_A_MESSAGE]
        yield pb.SearchResponse(rollouts=part)
