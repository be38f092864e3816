"""Routes for a task's rows and their history, and for the results of evaluations."""

import json
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query
from pydantic import Field, StrictBool, StrictInt

from rolloutd.buffer.api.rest.common import Body, CurrentRun
from rolloutd.core.results import AddedPrompts, PastEvaluation, PromptPage, from_wire

router = APIRouter(tags=["prompts"])


class OfTask(Body):
    task_name: str = Field("", description="May be left out if the run has only one task.")


class PromptQuery(OfTask):
    order: str = Field("row", description="A field, with a - before it for descending.")
    limit: int = Field(100, ge=0)
    offset: int = Field(0, ge=0)


class NewPrompts(OfTask):
    rows: list[dict[str, Any]] = Field(description="Each is like a line of the task's files.")
    request_id: str = Field("", description="Unset, the rows themselves tell a repeat.")


class Retirement(OfTask):
    rows: list[StrictInt]
    retired: StrictBool = Field(True, description="False brings the rows back.")


@dataclass
class WholePrompt:
    messages: list[Any]
    label: Any
    data_source: str
    metadata: dict[str, Any]


@dataclass
class Retired:
    changed: int


@dataclass
class Evaluations:
    evaluations: list[PastEvaluation]


@router.get("/prompts")
async def list_prompts(run: CurrentRun, query: Annotated[PromptQuery, Query()]) -> PromptPage:
    """A page of a task's rows, each with its history. `order=pass_rate` gives the hardest first."""
    found = await run.prompts.find(query.task_name, query.order, query.limit, query.offset)
    page: PromptPage = from_wire(found)
    return page


@router.get("/prompts/{row}")
async def get_prompt(
    run: CurrentRun, row: Annotated[int, Path(ge=0)], task_name: str = ""
) -> WholePrompt:
    """One row in full. `metadata` has its other columns."""
    read = await run.prompts.read(task_name, row)
    parts = [read.messages, read.label, read.data_source, read.metadata]
    # A row may hold dates, NaN or half a surrogate pair, and a reply may not.
    text = json.dumps(parts, ensure_ascii=False, default=str).encode(errors="replace")
    return WholePrompt(*json.loads(text, parse_constant=str))


@router.post("/prompts")
async def add_prompts(run: CurrentRun, body: NewPrompts) -> AddedPrompts:
    """Adds rows to a task: all, or none. They are drawn next. A repeat adds nothing."""
    rows = [json.dumps(row) for row in body.rows]
    added: AddedPrompts = from_wire(await run.prompts.add(body.task_name, rows, body.request_id))
    return added


@router.post("/prompts/retire")
async def retire_prompts(run: CurrentRun, body: Retirement) -> Retired:
    """Stops these rows from being drawn. Groups that are drawn already go on."""
    return Retired(await run.prompts.retire(body.task_name, body.rows, retired=body.retired))


@router.get("/evaluations")
async def list_evaluations(run: CurrentRun, task_name: str = "") -> Evaluations:
    """The metrics of past evaluations, by model step. Unset, `task_name` means every eval task."""
    return Evaluations(from_wire(run.evaluations(task_name)))
