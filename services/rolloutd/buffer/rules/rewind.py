"""Moving the run to where the trainer stands, or back to the very beginning."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from rolloutd.buffer.rules import eval_history, lifecycle, prompts, undelivered
from rolloutd.buffer.rules.redraws import Redrawn
from rolloutd.buffer.state.branches import branched
from rolloutd.buffer.state.lanes import EVAL_LANE, TRAINER_LANE
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.prompt_table import Staged
from rolloutd.buffer.state.records import BatchRecord, RolloutRecord, RunRecord, TaskRecord, Weights
from rolloutd.buffer.state.status import UNDELIVERED, Status, status_at_rest


def name_first_branch(run: RunRecord) -> None:
    """Tells a new run's steps from those of an earlier run of its name, which had another Redis."""
    if not (run.branches or run.last_group_id):
        run.branches = branched((), 1)


def start_fresh(ledger: Ledger, weights: Weights) -> None:
    """Empties the run. The id counters never go back."""
    for _ in clear(ledger):
        pass
    ledger.run.tasks = {name: TaskRecord() for name in ledger.config.task_by_name}
    ledger.replace_prompts({}, Staged())
    ledger.run.overrides, ledger.run.branches = (), branched((), 1)
    ledger.reconfigure()
    _go_on_from(ledger.run, weights)


def start(
    ledger: Ledger, weights: Weights, history: Sequence[BatchRecord], redrawn: Redrawn, now: float
) -> str:
    """Keeps all that these weights could have made. Gives a warning if prompts are lost.

    `history` has the batches after the weights' model step, and `redrawn` their prompts.
    """
    gone = {key: own for key, own in redrawn.items() if key[0] not in ledger.batches}
    warning = undelivered.count_rewound(ledger, weights.model_step, history, gone)
    prompts.take_back_delivered(ledger, weights.model_step, history)
    ledger.keep_history(weights.model_step)
    ledger.reset_tallies()
    _undo_later_work(ledger, weights, now)
    for (train_step, task_name), own in gone.items():
        for prompt in own:
            _in_old_order(
                ledger, lifecycle.add(ledger, task_name, prompt, now).group_id, train_step
            )
    ledger.run.branches = branched(ledger.run.branches, weights.model_step + 1)
    _go_on_from(ledger.run, weights)
    return warning


def clear(ledger: Ledger) -> Iterator[None]:
    """Deletes every batch, receipt, evaluation and group, and the history.

    It yields after each group, as there may be many.
    """
    ledger.keep_history(0)
    ledger.reset_tallies()
    for train_step in list(ledger.batches):
        ledger.delete_batch(train_step)
    for request_id in list(ledger.receipts):
        ledger.delete_receipt(request_id)
    eval_history.forget_from(ledger, 0)
    for group_id in list(ledger.groups):
        ledger.delete(group_id)
        yield


def forget_calls(run: RunRecord) -> None:
    """Clears what earlier calls left in the run, which no start or resume carries over."""
    run.requested, run.taken_at = False, None
    run.paused, run.paused_instances = False, ()
    run.evaluated, run.evaluated_before = "", {}


def _go_on_from(run: RunRecord, weights: Weights) -> None:
    """Makes `weights.model_step + 1` the next batch."""
    run.weights, run.train_step = weights, weights.model_step
    run.batch_size, run.prompts_digest = None, ""
    forget_calls(run)


def _in_old_order(ledger: Ledger, group_id: int, train_step: int) -> None:
    """Has the prompts of undone batches start step by step, ahead of those that no batch had."""
    if (group := ledger.groups.get(group_id)) and group.status is Status.INIT:
        ledger.put(replace(group, start_rank=train_step - ledger.run.next_step))


def _undo_later_work(ledger: Ledger, weights: Weights, now: float) -> None:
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
                _in_old_order(ledger, group_id, train_step)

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
