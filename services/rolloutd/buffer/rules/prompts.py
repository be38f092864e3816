"""What changes a task's rows: the outcomes of its groups, additions and retirements."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.prompt_table import Addition
from rolloutd.buffer.state.records import BatchRecord, GroupRecord
from rolloutd.buffer.state.row_history import Outcome
from rolloutd.buffer.state.status import Status
from rolloutd.core import limits
from rolloutd.core.rewards import passes
from rolloutd.errors import Conflict, InvalidRequest, LimitExceeded
from rolloutd.v1.buffer_pb2 import BatchStats

_MOST_WAITING = 2 * limits.BATCH_SIZE  # Only a run that fills no batch has so many outcomes.


def note_rejected(ledger: Ledger, group: GroupRecord) -> None:
    """Keeps the outcome of a filtered or failed group, for the next batch to fold in."""
    if outcome := _outcome(ledger, group):
        table = ledger.prompts(group.task_name)
        table.note(outcome)
        if len(table.outcomes) >= _MOST_WAITING:
            table.fold()


def note_batch(ledger: Ledger, task_name: str, delivered: Sequence[GroupRecord]) -> None:
    """Call it for each task, before `run.train_step` moves."""
    ledger.task(task_name).delivered += len(delivered)
    outcomes = [outcome for group in delivered if (outcome := _outcome(ledger, group))]
    ledger.prompts(task_name).fold(outcomes)


def take_back_delivered(ledger: Ledger, model_step: int, history: Iterable[BatchRecord]) -> None:
    """Takes the batches after `model_step` off the tasks' counts. Call it before the rewind."""
    batches = {batch.train_step: batch for batch in history} | ledger.batches
    for batch in (batch for step, batch in batches.items() if step > model_step):
        for name, groups in BatchStats.FromString(batch.stats).task_batch_sizes.items():
            task = ledger.task(name)
            task.delivered = max(0, task.delivered - groups)


def forget_history(ledger: Ledger, task_name: str) -> None:
    """The task's files have changed, so a row's number may now be that of another prompt."""
    ledger.prompts(task_name).forget_history()
    ledger.task(task_name).history_after = ledger.run.last_group_id


def add(
    ledger: Ledger, task_name: str, request_id: str, rows: Sequence[str]
) -> tuple[Addition, bool]:
    """Gives the addition, and whether an earlier request had made it."""
    _check_rows_stand(ledger)
    table = ledger.prompts(task_name)
    if earlier := table.additions.get(request_id):
        if earlier.rows != tuple(rows):
            raise Conflict(f"the request_id {request_id!r:.100} has added other rows before")
        return earlier, True
    size = table.added_bytes + sum(map(len, rows))
    if len(table.added) + len(rows) > limits.ADDED_ROWS or size > limits.ADDED_BYTES:
        raise LimitExceeded(
            f"a task takes {limits.ADDED_ROWS} added rows, of {limits.ADDED_BYTES >> 20} MiB in "
            "all. Put more into its files."
        )
    if ledger.redis_full:
        raise LimitExceeded("Redis has no room for more rows: raise its maxmemory")
    return table.add(request_id, rows), False


def retire(
    ledger: Ledger, task_name: str, rows: Sequence[int], file_rows: int, *, retired: bool
) -> int:
    """Gives how many rows that changed. Groups that are drawn already go on."""
    _check_rows_stand(ledger)
    table = ledger.prompts(task_name)
    count = file_rows + len(table.added)
    if (unknown := next((row for row in rows if not 0 <= row < count), None)) is not None:
        raise InvalidRequest(f"task {task_name} has rows 0 to {count - 1}, and no row {unknown}")
    return sum(table.retire(row, retired=retired) for row in rows)


def _check_rows_stand(ledger: Ledger) -> None:
    if ledger.drift:  # Accepting the change may give the rows other numbers.
        raise Conflict(ledger.drift)


def _outcome(ledger: Ledger, group: GroupRecord) -> Outcome | None:
    task = ledger.config.task_by_name.get(group.task_name)
    if task is None or task.dataset.is_endless or not group.policy.drawn:
        return None
    if group.group_id <= ledger.task(task.name).history_after:
        return None
    known = (group.group_id, group.row, ledger.run.next_step, len(group.rollouts))
    if any(rollout.status is Status.FAILED for rollout in group.rollouts):
        return Outcome(*known)
    scores = [score for rollout in group.rollouts if (score := rollout.score) is not None]
    pass_rate = fmean(passes(score, task.pass_reward) for score in scores) if scores else None
    return Outcome(*known, group.tokens / len(group.rollouts), group.reward_mean, pass_rate)
