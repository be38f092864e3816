"""Moving the run to other weights, or to where the trainer stands."""

from msgspec.structs import replace

from rolloutd.buffer.rules import eval_history, lifecycle
from rolloutd.buffer.state.lanes import EVAL_LANE, TRAINER_LANE
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.prompt_table import Staged
from rolloutd.buffer.state.records import RolloutRecord, RunRecord, TaskRecord, Weights
from rolloutd.buffer.state.status import UNDELIVERED, Status, status_at_rest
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


def weights_for_update(ledger: Ledger, model_step: int, path: str) -> Weights:
    """The run's own weights if the update is a repeat, and a new version otherwise."""
    run = ledger.run
    check_model_step(run, model_step)
    if "weights" in run.released:
        raise Conflict('there is no room for weights; call restore_memory(parts=["weights"]) first')
    if model_step > run.weights.model_step or not run.weights.path:
        return Weights.new(ledger.config.run, model_step, path)
    if path != run.weights.path:
        raise Conflict(
            f"model_step {model_step} was loaded from {run.weights.path}, not {path or 'tensors'}. "
            "To replace it, call start(model_step=..., path=...)."
        )
    return run.weights


def commit_weights(ledger: Ledger, weights: Weights) -> None:
    """From here on, new leases name these weights."""
    ledger.run.weights = weights


def start(ledger: Ledger, weights: Weights, now: float, *, fresh: bool) -> None:
    """Makes `weights.model_step + 1` the next batch. The id counters never go back."""
    run = ledger.run
    ledger.keep_history(0 if fresh else weights.model_step)
    ledger.reset_tallies()
    if fresh:
        _empty(ledger)
    else:
        _rewind(ledger, weights, now)
    run.weights, run.train_step = weights, weights.model_step
    run.batch_size, run.prompts_digest = None, ""
    forget_calls(run)


def forget_calls(run: RunRecord) -> None:
    """Clears what earlier calls left in the run, which no start or resume carries over."""
    run.requested, run.taken_at = False, None
    run.paused, run.paused_instances = False, ()
    run.evaluated, run.evaluated_before = "", {}


def _empty(ledger: Ledger) -> None:
    for train_step in list(ledger.batches):
        ledger.delete_batch(train_step)
    for request_id in list(ledger.receipts):
        ledger.delete_receipt(request_id)
    for group_id in list(ledger.groups):
        ledger.delete(group_id)
    ledger.run.tasks = {name: TaskRecord() for name in ledger.config.task_by_name}
    ledger.replace_prompts({}, Staged())
    eval_history.forget_from(ledger, 0)
    ledger.run.overrides = ()
    ledger.reconfigure()


def _rewind(ledger: Ledger, weights: Weights, now: float) -> None:
    for group in ledger.running():
        lifecycle.release(ledger, group, now)
    for group in (*ledger.lane(TRAINER_LANE), *ledger.lane(EVAL_LANE)):
        ledger.delete(group.group_id)
    for task in ledger.run.tasks.values():
        task.tail_batch = False

    # Another path for the run's current step may hold other weights, so that step's tokens go too.
    current = ledger.run.weights
    replaced = weights.model_step == current.model_step and weights.path != current.path
    first_lost = weights.model_step if replaced else weights.model_step + 1
    eval_history.forget_from(ledger, first_lost)

    def is_lost(rollout: RolloutRecord) -> bool:
        return (rollout.newest_step or 0) >= first_lost

    for train_step in [step for step in ledger.batches if step > weights.model_step]:
        for group_id in ledger.delete_batch(train_step).group_ids:
            if not (group := ledger.groups[group_id]).policy.regenerable:
                ledger.put(replace(group, status=Status.COMPLETED, train_step=None))
            else:
                lifecycle.requeue(ledger, group)

    lost_puts = set()
    for group in [group for group in ledger.groups.values() if group.status in UNDELIVERED]:
        kept = lifecycle.discard(ledger, group, is_lost, Status.ABORTED)
        if kept != group and not group.policy.regenerable:
            ledger.delete(group.group_id)
            lost_puts.add(group.group_id)
        elif kept != group:
            ledger.put(replace(kept, status=status_at_rest(r.status for r in kept.rollouts)))

    # Their producer may make them again, and put them under the same request id.
    for request_id, receipt in list(ledger.receipts.items()):
        if not lost_puts.isdisjoint(receipt.group_ids):
            ledger.delete_receipt(request_id)
