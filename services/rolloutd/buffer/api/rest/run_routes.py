"""Routes that show and steer the run as a whole."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Query

from rolloutd.buffer.api.rest.common import Body, CurrentRun, Destructive, Step
from rolloutd.config.secrets import without_secrets
from rolloutd.config.steering import ConfigPatch, can_steer
from rolloutd.config.variables import unfill
from rolloutd.core.results import BatchStats, RunStatus, WeightsResult, WorkerStatus, from_wire
from rolloutd.v1 import buffer_pb2

router = APIRouter(tags=["run"])


class NewWeights(Body):
    model_step: Step
    path: str


class Continue(Body):
    model_step: Step | None = None


@dataclass
class PastBatch:
    train_step: int
    model_step: int
    taken_at: float
    kept: bool
    stats: BatchStats


@dataclass
class Batches:
    batches: list[PastBatch]


@dataclass
class Workers:
    workers: list[WorkerStatus]


@dataclass
class Reloaded:
    changed: list[str]


@dataclass
class Reset:
    dry_run: bool
    discarded: dict[str, int]


@router.get("/status")
async def get_status(run: CurrentRun) -> RunStatus:
    """The run as it is now. `waiting_for` says in words what the next batch waits for."""
    status: RunStatus = from_wire(run.status())
    return status


@router.get("/batches")
async def get_batches(
    run: CurrentRun, limit: Annotated[int, Query(ge=1, le=10_000)] = 100
) -> Batches:
    """The statistics of the newest batches, oldest first. A `kept` batch can be asked for again."""
    return Batches(
        [
            PastBatch(
                train_step=batch.train_step,
                model_step=batch.model_step,
                taken_at=batch.taken_at,
                kept=run.keeps_batch(batch.train_step),
                stats=from_wire(buffer_pb2.BatchStats.FromString(batch.stats)),
            )
            for batch in await run.history(limit)
        ]
    )


@router.get("/workers")
async def get_workers(run: CurrentRun) -> Workers:
    """The workers of the inference services that are connected."""
    return Workers((await get_status(run)).workers)


@router.post("/pause")
async def pause(run: CurrentRun) -> RunStatus:
    """Interrupts generation and stores it. Answers once the engines are idle."""
    await run.control.pause()
    return await get_status(run)


@router.post("/continue")
async def continue_(run: CurrentRun, body: Continue) -> RunStatus:
    """Ends a pause. Give `model_step` if you loaded the engines yourself meanwhile."""
    await run.control.continue_(body.model_step)
    return await get_status(run)


@router.post("/weights")
async def update_weights(run: CurrentRun, body: NewWeights) -> WeightsResult:
    """Loads a Hugging Face folder on every worker."""
    result: WeightsResult = from_wire(await run.control.update_weights(body.model_step, body.path))
    return result


@router.get("/config")
async def get_config(run: CurrentRun) -> dict[str, Any]:
    """The config in force, with each task's production settings spelled out, and no secrets."""
    config = run.config
    shown = config.model_dump(mode="json")
    for task in shown["tasks"]:
        in_force = config.task_production[task["name"]]
        task["production"] = in_force.model_dump(include=set(task["production"]))
    unfill(
        shown, {place: text for place, text in config.as_written.items() if not can_steer(place)}
    )
    hidden: dict[str, Any] = without_secrets(shown)
    return hidden | {"warnings": config.warnings()}


@router.patch("/config")
async def patch_config(run: CurrentRun, patch: ConfigPatch) -> dict[str, Any]:
    """Changes the live run. A change holds until a reset, or until the file's value is edited."""
    await run.control.steer(patch)
    return await get_config(run)


@router.post("/config/accept")
async def accept_changes(run: CurrentRun) -> RunStatus:
    """Keeps what the run holds, after a restart with a changed dataset, agent or judge."""
    await run.control.accept_changes()
    return await get_status(run)


@router.post("/config/reload")
async def reload(run: CurrentRun) -> Reloaded:
    """Reads the datasets, judges and filters again on every node, or on none, and accepts them."""
    return Reloaded(await run.reloader.reload())


@router.post("/reset")
async def reset(run: CurrentRun, body: Destructive) -> Reset:
    """Empties the run, rewinds its datasets and goes back to the config's model."""
    body.check()
    discarded = run.held_groups()
    if not body.dry_run:
        await run.control.start(0, "", fresh=True, needs_worker=False)
    return Reset(body.dry_run, discarded)
