"""Which model steps an update may name, and committing its weights."""

from collections.abc import Iterable

from msgspec.structs import replace

from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import RunRecord, Weights
from rolloutd.core.delta_paths import place_of
from rolloutd.core.samples import ANY_NAMES, names_of
from rolloutd.errors import Conflict


def check_model_step(run: RunRecord, model_step: int) -> None:
    """Refuses a step that would make the staleness of tokens wrong."""
    if model_step < run.weights.model_step:
        raise Conflict(
            f"model_step {model_step} is before the run's {run.weights.model_step}. "
            "To go back, call start(model_step=..., path=...)."
        )
    if model_step > run.train_step:
        raise Conflict(
            f"model_step {model_step} is ahead of the last batch, train_step {run.train_step}. "
            "It counts batches trained on. To jump ahead, call start(model_step=..., path=...)."
        )


def weights_for_update(
    ledger: Ledger, model_step: int, path: str, request_id: str = "", any_path: bool = False
) -> Weights:
    """The run's own weights for a retry of the call that brought them, and else a new version."""
    run = ledger.run
    check_model_step(run, model_step)
    if "weights" in run.released:
        raise Conflict('there is no room for weights; call restore_memory(parts=["weights"]) first')
    if model_step == run.weights.model_step and run.weights.path:
        if place_of(path) != place_of(run.weights.path) and not any_path:
            raise Conflict(
                f"model_step {model_step} was loaded from {run.weights.path}, not "
                f"{path or 'tensors'}. To replace it, call start(model_step=..., path=...)."
            )
        if request_id and request_id == run.weights.request_id:
            return run.weights
    return replace(
        Weights.new(ledger.config.run, model_step, path),
        request_id=request_id,
        base_version=run.weights.version,
        base_names=updated_names(ledger),
    )


def updated_names(ledger: Ledger) -> str:
    """The digest of the tensors' names, if every update since the config's model had the same."""
    weights = ledger.run.weights
    if weights.path == ledger.config.model:
        return ANY_NAMES
    names = names_of(weights.digest)
    return names if weights.base_names in (ANY_NAMES, names) else ""


def note_digest(ledger: Ledger, digests: Iterable[str]) -> None:
    """Keeps the first that a worker gives for the run's weights. Later loads must match it."""
    if not ledger.run.weights.digest and (digest := next(filter(None, digests), "")):
        ledger.run.weights = replace(ledger.run.weights, digest=digest)


def commit_weights(ledger: Ledger, weights: Weights) -> None:
    """From here on, new leases name these weights."""
    ledger.run.weights = weights
