"""Routes that read the history. They are the same with a live run and with none."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from rolloutd.buffer.api.rest.common import Body, History, OfBranch
from rolloutd.buffer.api.rest.group_routes import BY_ID, QueryParameters
from rolloutd.buffer.query.syntax import parse_json
from rolloutd.core import limits
from rolloutd.core.results import BatchStats, PastEvaluation, QueryResult, SearchResult, from_wire
from rolloutd.history.reading import Reading

router = APIRouter(tags=["history"])


class PastGroups(QueryParameters):
    branch: OfBranch = ""


class SearchParameters(Body):
    text: str = Field("", description="Found as it is written.")
    regex: str = Field("", description="In RE2's syntax. `(?i)` at its start ignores case.")
    where: str = Field("", description="A query, as JSON.")
    branch: OfBranch = ""
    limit: int = Field(20, ge=0, le=limits.PAGE_ROWS)
    offset: int = Field(0, ge=0, lt=2**32)


@dataclass
class BranchView:
    name: str
    parent: str | None
    first_step: int
    last_step: int | None


@dataclass
class Outline:
    run: str
    live: bool
    branch: str
    branches: list[BranchView]
    losses: list[dict[str, Any]]


@dataclass
class PastStep:
    train_step: int
    model_step: int
    branch: str
    taken_at: float
    stats: BatchStats


@dataclass
class Steps:
    steps: list[PastStep]


@dataclass(frozen=True, kw_only=True)
class BranchEvaluation(PastEvaluation):
    branch: str


@dataclass
class BranchEvaluations:
    evaluations: list[BranchEvaluation]


@router.get("/search")
async def search(past: History, asked: Annotated[SearchParameters, Query()]) -> SearchResult:
    """Finds rollouts by their text, oldest first, and counts them by step."""
    where, page = parse_json(asked.where, of_history=True), (asked.limit, asked.offset)
    found: SearchResult = from_wire(
        await past.search(asked.text, asked.regex, where, asked.branch, *page)
    )
    return found


@router.get("/history", response_model=Outline)
async def get_outline(past: History, request: Request) -> dict[str, Any]:
    """The branches, oldest first, and what could not be written. `branch` is the present one."""
    return await past.ask(Reading.outline) | {"live": request.app.state.leadership is not None}


@router.get("/history/steps", response_model=Steps)
async def list_steps(past: History, branch: OfBranch = "") -> Response:
    """The statistics of every step, oldest first."""
    return Response(await past.ask(Reading.steps_json, branch), media_type="application/json")


@router.get("/history/evaluations", response_model=BranchEvaluations)
async def list_past_evaluations(past: History, branch: OfBranch = "") -> Response:
    """By model step. Their answers are the groups with that `model_step` and `task_name`."""
    text = await past.ask(Reading.evaluations_json, branch)
    return Response(text, media_type="application/json")


@router.get("/history/groups")
async def list_past_groups(past: History, page: Annotated[PastGroups, Query()]) -> QueryResult:
    """Summaries of the groups that match. `{"step": 40}` gives all that ended at that step."""
    query, order = parse_json(page.where, of_history=True), BY_ID.get(page.order, page.order)
    offset = min(page.offset, 2**62)
    total, groups = await past.summaries(query, page.branch, order, page.limit, offset)
    return QueryResult(total=total, groups=from_wire(groups))
