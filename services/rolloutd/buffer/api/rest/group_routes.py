"""Routes that find, show, add and change groups."""

import asyncio
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query
from pydantic import Field

from rolloutd.buffer.api.rest.common import Body, CurrentRun, Destructive, Model
from rolloutd.buffer.api.rest.group_views import (
    GroupView,
    RolloutTokens,
    SequenceTokens,
    view_group,
    view_sequences,
    view_tokens,
)
from rolloutd.buffer.api.rest.put_bodies import PutBody
from rolloutd.buffer.query import syntax
from rolloutd.buffer.rules.edits import Action
from rolloutd.core.group import Rollout, read_group, write_group
from rolloutd.core.results import PutResult, QueryResult, from_wire
from rolloutd.errors import InvalidRequest, NotFound
from rolloutd.v1 import buffer_pb2

router = APIRouter(prefix="/groups", tags=["groups"])

Id = Annotated[int, Path(ge=1, lt=2**53)]

_BY_ID = {"oldest": "group_id", "newest": "-group_id"}


class Page(Body):
    limit: int = Field(100, ge=0, le=1_000)
    offset: int = Field(0, ge=0)
    order: str = Field(
        "oldest",
        description="By id, or by a field of queries, with a - before it for descending.",
        json_schema_extra={"enum": [*_BY_ID, *(s + f for f in syntax.FIELDS for s in ("", "-"))]},
    )


class QueryParameters(Page):
    where: str = Field("", description="A query, as JSON.")


class QueryBody(Page):
    where: dict[str, Any] = Field(default_factory=dict)


class Edit(Destructive):
    where: dict[str, Any]


@dataclass
class Edited:
    dry_run: bool
    matched: int
    changed: int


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


@router.get("/{group_id}")
async def get_group(run: CurrentRun, model: Model, group_id: Id) -> GroupView:
    """The prompt, and each rollout's text by the model step that wrote it."""
    return await asyncio.to_thread(view_group, *await run.groups.read(group_id), model)


@router.get("/{group_id}/rollouts/{rollout_id}")
async def get_rollout(run: CurrentRun, model: Model, group_id: Id, rollout_id: Id) -> RolloutTokens:
    """One rollout, with its per-token arrays. Gives 409 for one whose arrays are in sequences."""
    return await asyncio.to_thread(view_tokens, await _rollout(run, group_id, rollout_id), model)


@router.get("/{group_id}/rollouts/{rollout_id}/sequences")
async def get_sequences(run: CurrentRun, group_id: Id, rollout_id: Id) -> list[SequenceTokens]:
    """The prompt and the per-token arrays of each of a rollout's sequences."""
    return await asyncio.to_thread(view_sequences, await _rollout(run, group_id, rollout_id))


async def _rollout(run: CurrentRun, group_id: int, rollout_id: int) -> Rollout:
    _, group = await run.groups.read(group_id)
    for rollout in (await asyncio.to_thread(read_group, group)).rollouts:
        if rollout.rollout_id == rollout_id:
            return rollout
    raise NotFound(f"group {group_id} has no rollout {rollout_id}")


async def _find(run: CurrentRun, query: syntax.Query, page: Page) -> QueryResult:
    ids = await run.groups.find(query, _BY_ID.get(page.order, page.order))
    shown = ids[page.offset :][: page.limit]
    return QueryResult(total=len(ids), groups=from_wire(await run.groups.summaries(shown)))


async def _edit(run: CurrentRun, body: Edit, action: Action) -> Edited:
    body.check()
    edited = await run.groups.edit(syntax.parse(body.where), action, dry_run=body.dry_run)
    return Edited(body.dry_run, edited.matched, edited.changed)
