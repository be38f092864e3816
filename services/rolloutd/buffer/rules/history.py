"""What the history is told, and what it must do without when it cannot keep up."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import asdict

from rolloutd.buffer.state.backlog import Ended, Entry
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import BatchRecord
from rolloutd.core.results import from_wire
from rolloutd.history.layout import Evaluation, Loss, Step
from rolloutd.v1.buffer_pb2 import BatchStats, PastEvaluation

MOST_BYTES = 2 << 30
"""Of the pieces that Redis holds only for the history."""
MOST_GROUPS = 200_000
_PART_ENTRIES = 2_500
_PATIENCE_S = 5  # When Redis is full, production waits for the history no longer than this.


def note_step(ledger: Ledger, batch: BatchRecord) -> None:
    if (backlog := ledger.backlog).is_on:
        branch, stats = backlog.enter_branch(ledger.run), BatchStats.FromString(batch.stats)
        step, model_step, plain = batch.train_step, batch.model_step, asdict(from_wire(stats))
        backlog.add_note(Step(branch=branch, train_step=step, model_step=model_step, stats=plain))


def note_evaluation(ledger: Ledger, result: PastEvaluation) -> None:
    if (backlog := ledger.backlog).is_on:
        note = Evaluation(
            branch=backlog.enter_branch(ledger.run),
            task_name=result.task_name,
            model_step=result.model_step,
            result=asdict(from_wire(result)),
        )
        backlog.add_note(note)


def in_parts(entries: Iterable[Entry], part_bytes: int) -> Iterator[list[Entry]]:
    """In their order. A part's last entry may take it past `part_bytes`."""
    part, size = list[Entry](), 0
    for entry in entries:
        part.append(entry)
        size += entry.ended.group.size if entry.ended else 0
        if size >= part_bytes or len(part) == _PART_ENTRIES:
            yield part
            part, size = [], 0
    if part:
        yield part


def past_bound(ledger: Ledger, unix_time: float, being_written: Container[str]) -> list[Entry]:
    """The oldest rollouts that must be given up. Those that the run still holds cost no bytes."""
    waiting = [(e, e.ended) for e in ledger.backlog.entries.values() if e.ended]
    count = len(waiting)
    costs = [0 if _is_held(ledger, ended) else ended.group.size for _, ended in waiting]
    size, lost = sum(costs), []
    for (entry, ended), cost in zip(waiting, costs, strict=True):
        is_in_the_way = ledger.redis_full and ended.at < unix_time - _PATIENCE_S
        must_go = count > MOST_GROUPS or (cost and (size > MOST_BYTES or is_in_the_way))
        if must_go and entry.name not in being_written:
            lost.append(entry)
            count, size = count - 1, size - cost
    return lost


def give_up(ledger: Ledger, entries: Iterable[Entry], reason: str) -> int:
    """Puts a note in their place, and gives the number of their rollouts."""
    by_branch: defaultdict[str, list[Ended]] = defaultdict(list)
    for entry in entries:
        if entry.ended and entry.name in ledger.backlog.entries:
            by_branch[entry.ended.branch].append(entry.ended)
            ledger.backlog.remove([entry.name])
    losses = [loss_of(own, reason) for own in by_branch.values()]
    for loss in losses:
        ledger.backlog.add_note(loss)
    return sum(loss.rollouts for loss in losses)


def loss_of(lost: list[Ended], reason: str) -> Loss:
    """They are of one branch."""
    steps = [ended.train_step for ended in lost]
    return Loss(
        branch=lost[0].branch,
        first_step=min(steps),
        last_step=max(steps),
        rollouts=sum(len(ended.group.rollouts) for ended in lost),
        reason=reason,
    )


def _is_held(ledger: Ledger, ended: Ended) -> bool:
    held = ledger.groups.get(ended.group.group_id)
    if held is None or held.key != ended.group.key:
        return False
    return held.rollouts is ended.group.rollouts or held.rollouts == ended.group.rollouts
