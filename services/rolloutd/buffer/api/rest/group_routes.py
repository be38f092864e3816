"""Routes that find, show, add and change groups."""

from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import Field

from rolloutd.buffer.api.rest.common import Body, CurrentRun, Destructive
from rolloutd.buffer.api.rest.put_bodies import PutBody
from rolloutd.buffer.operations.group_admin import Edited
from rolloutd.buffer.query import syntax
from rolloutd.buffer.rules.edits import Action
from rolloutd.core.group import write_group
from rolloutd.core.results import PutResult, QueryResult, from_wire
from rolloutd.errors import InvalidRequest
from rolloutd.v1 import buffer_pb2

router = APIRouter(prefix="/groups", tags=["groups"])

BY_ID = {"oldest": "group_id", "newest": "-group_id"}


class Page(Body):
    limit: int = Field(100, ge=0, le=1_000)
    offset: int = Field(0, ge=0)
    order: str = Field(
        "oldest",
        description="By id, or by a field of queries, with a - before it for descending.",
        json_schema_extra={"enum": [*BY_ID, *(s + f for f in syntax.FIELDS for s in ("", "-"))]},
    )


class QueryParameters(Page):
    where: str = Field("", description="A query, as JSON.")


class QueryBody(Page):
    where: dict[str, Any] = Field(default_factory=dict)


class Edit(Destructive):
    where: dict[str, Any]


@router.get("")
async def list_groups(run: CurrentRun, page: Annotated[QueryParameters, Query()]) -> QueryResult:
    """Summaries of the groups that match."""
    return await _find(run, syntax.parse_json(page.where), page)


@router.post("/query")
async def query_groups(run: CurrentRun, body: QueryBody) -> QueryResult:
    """The same, with the query in the body. It changes nothing."""
    return await _find(run, syntax.parse(body.where), body)


@router.post("")
async def put_groups(run: CurrentRun, body: PutBody) -> PutResult:
    """Adds groups that were made elsewhere: all, or none. Gives 429 while a task is at its cap."""
    request = buffer_pb2.PutGroupsRequest(request_id=body.request_id)
    for place, group in enumerate(body.groups):
        try:
            request.groups.add().ParseFromString(b"".join(write_group(group.group())))
        except InvalidRequest as error:
            raise InvalidRequest(f"group {place}: {error}") from None
    result: PutResult = from_wire(await run.puts.put(request, wait_s=0))
    return result


@router.post("/requeue")
async def requeue_groups(run: CurrentRun, body: Edit) -> Edited:
    """Generates the matching groups again from their prompts, unless they were delivered or put."""
    return await _edit(run, body, "requeue")


@router.post("/delete")
async def delete_groups(run: CurrentRun, body: Edit) -> Edited:
    """Deletes the matching groups, unless they were delivered. Their prompts skip this epoch."""
    return await _edit(run, body, "delete")


async def _find(run: CurrentRun, query: syntax.Query, page: Page) -> QueryResult:
    ids = await run.groups.find(query, BY_ID.get(page.order, page.order))
    shown = ids[page.offset :][: page.limit]
    return QueryResult(total=len(ids), groups=from_wire(await run.groups.summaries(shown)))


async def _edit(run: CurrentRun, body: Edit, action: Action) -> Edited:
    body.check()
    return await run.groups.edit(syntax.parse(body.where), action, dry_run=body.dry_run)
