"""What a draw from a dataset changes in its task, and the suspension that stops draws."""

from collections.abc import Sequence

from rolloutd.buffer.rules import lifecycle
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import Cursor, Prompt


def add_drawn(
    ledger: Ledger, task_name: str, prompts: Sequence[Prompt], cursor: Cursor, now: float
) -> None:
    """The cursor moves in the same commit as the groups, so no row is skipped or drawn twice."""
    task = ledger.task(task_name)
    task.cursor = cursor
    task.drawn += len(prompts)
    for prompt in prompts:
        lifecycle.add(ledger, task_name, prompt, now)


def suspend(ledger: Ledger, task_name: str, draw_error: str = "") -> None:
    """Without a `draw_error`, the cause is the task's streak of rejected groups."""
    task = ledger.task(task_name)
    task.suspended = True
    if draw_error:
        task.draw_error = task.last_error = draw_error


def lift_suspensions(ledger: Ledger) -> None:
    for task in ledger.run.tasks.values():
        if task.suspended:
            task.suspended, task.rejected_streak, task.draw_error = False, 0, ""
