"""Prompts that were drawn from a dataset, and that no batch will deliver in their epoch.

Those whose groups are held are counted in the ledger's index, so a requeue takes them off the
count. The others are counted in their task's record.
"""

from collections import Counter
from collections.abc import Iterable

from rolloutd.buffer.rules.redraws import Redrawn
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import BatchRecord, GroupRecord
from rolloutd.errors import DatasetExhausted

CAUSES = {
    "failed": "failed",
    "filtered": "filtered",
    "dropped": "dropped as too stale",
    "unreadable": "in rows that could not be read",
    "too_long": "too long",
    "deleted": "deleted",
    "rewound": "in batches that start() went back past",
}
_REQUEUED = ("failed", "filtered", "dropped")  # Each is also the status of such a group.


def by_cause(ledger: Ledger, task_name: str) -> dict[str, int]:
    """Counts the task's undelivered prompts. Every cause is a key, even with a count of 0."""
    task = ledger.task(task_name)
    gone = task.forgotten | {"too_long": task.cursor.skipped}
    return {cause: gone.get(cause, 0) + ledger.given_up(task_name, cause) for cause in CAUSES}


def forget(ledger: Ledger, group: GroupRecord) -> None:
    """Deletes a group that was never delivered, and keeps the count of its prompt."""
    if group.policy.drawn:
        _count(ledger, group.task_name, group.given_up_as or "deleted", 1)
    ledger.delete(group.group_id)


def count_rewound(
    ledger: Ledger, model_step: int, history: Iterable[BatchRecord], redrawn: Redrawn
) -> str:
    """Counts the prompts of later batches that are neither kept nor redrawn, for a warning.

    Call it before the run goes back to `model_step`.
    """
    steps = range(model_step + 1, min(ledger.batches, default=ledger.run.next_step))
    known = [batch for batch in history if batch.train_step in steps]
    prompts: Counter[str] = Counter()
    for batch in known:
        prompts.update(batch.drawn)
    for (_, name), own in redrawn.items():
        prompts[name] -= len(own)
    lost = {task.name: prompts[task.name] for task in ledger.config.tasks if task.has_dataset}
    for name, count in lost.items():
        _count(ledger, name, "rewound", count)
    drew = any(t.cursor.epoch or t.cursor.position for t in ledger.run.tasks.values())
    is_partial = drew and len(known) < len(steps)
    if not (sum(lost.values()) or is_partial):
        return ""
    which = f"batch {steps[0]}" if len(steps) == 1 else f"batches {steps[0]} to {steps[-1]}"
    parts = [f"{sum(lost.values())} prompts"] if any(lost.values()) else []
    if is_partial:
        parts.append(f"any prompts of {len(steps) - len(known)} steps that the history lacks")
    return (
        f"the run no longer keeps {which}, so {' and '.join(parts)} are left out of their epoch. "
        "To lose none, resume from a checkpoint, or raise history_steps to span the steps between "
        "the trainer's saves."
    )


def explain(ledger: Ledger, ended: DatasetExhausted) -> DatasetExhausted:
    """Adds how many prompts were never delivered, and how to requeue them."""
    names = list(ledger.config.task_by_name)
    counts: Counter[str] = Counter()
    for name in names:
        counts.update(by_cause(ledger, name))
    if not (total := counts.total()):
        return ended
    causes = ", ".join(f"{count} {CAUSES[cause]}" for cause, count in counts.items() if count)
    text = f"{ended}, but {_prompts(total)} never delivered: {causes}."
    held = {cause: sum(ledger.given_up(name, cause) for name in names) for cause in _REQUEUED}
    if statuses := [f'"{cause}"' for cause, count in held.items() if count]:
        where = statuses[0] if len(statuses) == 1 else f'{{"$in": [{", ".join(statuses)}]}}'
        text += (
            f" To requeue the {sum(held.values())} that the buffer still holds, POST "
            f'{{"where": {{"status": {where}}}, "confirm": true}} to /v1/groups/requeue on its '
            f"HTTP port, and ask for batch {ledger.run.next_step} again."
        )
    else:
        text += " The buffer holds none that it could requeue."
    errors = (ledger.task(name).last_error for name in names)
    if counts["failed"] and (last := next(filter(None, errors), None)):
        text += f" The last failure: {last}"
    error = DatasetExhausted(text)
    error.undelivered_prompts = total
    return error


def _prompts(count: int) -> str:
    return "1 prompt was" if count == 1 else f"{count} prompts were"


def _count(ledger: Ledger, task_name: str, cause: str, prompts: int) -> None:
    if prompts:
        forgotten = ledger.task(task_name).forgotten
        forgotten[cause] = forgotten.get(cause, 0) + prompts
