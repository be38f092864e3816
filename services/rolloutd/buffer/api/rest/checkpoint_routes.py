"""Routes that save and resume."""

from dataclasses import dataclass

from fastapi import APIRouter

from rolloutd.buffer.api.rest.common import Body, CurrentRun, Destructive, Step
from rolloutd.core.results import Checkpoint, from_wire

router = APIRouter(prefix="/checkpoints", tags=["checkpoints"])


class Save(Body):
    name: str
    train_step: Step | None = None


class Resume(Destructive):
    weights_path: str = ""
    replace: bool = True  # The required `confirm` already allows discarding what the run holds.


@dataclass
class Checkpoints:
    checkpoints: list[Checkpoint]


@dataclass
class Resumed:
    dry_run: bool
    discarded: dict[str, int]
    checkpoint: Checkpoint


@router.get("")
async def list_checkpoints(run: CurrentRun) -> Checkpoints:
    """Oldest first."""
    return Checkpoints(from_wire(await run.checkpoints.listing()))


@router.post("")
async def save(run: CurrentRun, body: Save) -> Checkpoint:
    """Writes a checkpoint while production goes on."""
    saved: Checkpoint = from_wire(await run.checkpoints.save(body.name, body.train_step))
    return saved


@router.post("/{name}/resume")
async def resume(run: CurrentRun, name: str, body: Resume) -> Resumed:
    """Replaces what the run holds. Give `weights_path` if the weights have moved."""
    body.check()
    discarded = run.held_groups()
    if body.dry_run:
        checkpoint = await run.checkpoints.preview(name)
    else:
        checkpoint = await run.checkpoints.resume(
            name, replace=body.replace, weights_path=body.weights_path, request_id=""
        )
    return Resumed(body.dry_run, discarded, from_wire(checkpoint))
