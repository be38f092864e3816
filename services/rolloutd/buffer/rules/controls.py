"""Pauses, released memory, steering and the clock: what is set on a run from outside."""

from collections.abc import Collection

from rolloutd.buffer.rules import delivery, steps
from rolloutd.buffer.state import overrides
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import Weights
from rolloutd.config.steering import ConfigPatch, steered
from rolloutd.errors import Conflict


def pause(ledger: Ledger, instances: Collection[str]) -> None:
    """`instances` are the workers that are up. A repeated pause keeps those of the first."""
    run = ledger.run
    if not run.paused:
        run.paused, run.paused_instances = True, tuple(instances)


def continue_(ledger: Ledger, model_step: int | None, *, has_workers: bool) -> None:
    """Ends a pause. `model_step` is that of weights which the trainer has loaded meanwhile."""
    run = ledger.run
    is_repeat = not run.paused and model_step == run.weights.model_step
    if model_step is not None and not is_repeat:
        steps.check_model_step(run, model_step)
        if ledger.config.inference.lora:
            raise Conflict("requests must name their adapter, so give it to update_weights")
        if not run.paused and has_workers:
            raise Conflict(
                "call pause_produce before loading the engines: without it, nobody knows "
                "which weights made a token"
            )
        weights = Weights.new(ledger.config.run, model_step, "", run.paused_instances)
        steps.commit_weights(ledger, weights)
    run.paused, run.paused_instances = False, ()


def set_released(ledger: Ledger, parts: Collection[str]) -> None:
    """Leaves exactly these parts of the workers' memory to the trainer."""
    ledger.run.released = tuple(sorted(parts))


def steer(ledger: Ledger, patch: ConfigPatch) -> None:
    settings = patch.settings(ledger.config)
    delivery.check_steering(ledger, steered(ledger.config, settings))
    overrides.add(ledger.file_config, ledger.run, settings)
    ledger.reconfigure()


def follow_clock_step(ledger: Ledger, step_s: float) -> None:
    """Keeps the times that users see in line with a wall clock that has been set."""
    ledger.run.wall_offset_s += step_s
