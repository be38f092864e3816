"""The files of one run's history. They are a stored format, and need no run to be read.

    rollouts/00000001.parquet   a row for each rollout, in the order of writing. See `rows.py`.
    _notes/00000001.jsonl       a line for each note: a Branch, a Step, an Evaluation or a Loss

- Only rollouts are in files named `.parquet`, and pyarrow passes over `_notes` for its underscore.
  So DuckDB and pandas can be given the whole folder.
- A file is only ever replaced whole, in one step, and no row moves to another file. The newest of
  each kind is replaced by a longer one until it is large. Older ones shrink: see `retention.py`.
- A step's note is written after its rollouts.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import Struct

ROLLOUTS, NOTES = "rollouts", "_notes"
SUFFIXES = {ROLLOUTS: ".parquet", NOTES: ".jsonl"}

Outcome = Literal[
    "delivered",
    "evaluated",
    "filtered",
    "failed",
    "dropped",  # Too stale, and its group was given up.
    "expired",  # Too stale, and generated again.
    "replaced",  # A try that failed, and that another took the place of.
    "discarded",  # By a rewind, or by an operator.
]


class _Note(Struct, frozen=True, kw_only=True, tag_field="kind"):
    branch: str
    at: float = 0.0  # Unix time.
    entry: str = ""  # Names the note, so that it is written once.


class Branch(_Note, frozen=True, tag="branch"):
    """The run is on this branch from here on.

    Attributes:
        lineage: The branches that lead to it, oldest first and itself last, each with its first
            step. One that made nothing has no note of its own.
    """

    lineage: tuple[tuple[str, int], ...]
    run: str = ""
    model: str = ""

    @property
    def first_step(self) -> int:
        return self.lineage[-1][1]

    @property
    def parent(self) -> str | None:
        return self.lineage[-2][0] if len(self.lineage) > 1 else None

    @property
    def ends(self) -> dict[str, int | None]:
        """For each branch of the lineage, its first step that does not lead here. None for this."""
        later = [first_step for _, first_step in self.lineage[1:]]
        return dict(zip((name for name, _ in self.lineage), [*later, None], strict=True))

    def includes(self, branch: str, step: int) -> bool:
        ends = self.ends
        return branch in ends and ((end := ends[branch]) is None or step < end)


class Step(_Note, frozen=True, tag="step"):
    train_step: int
    model_step: int
    stats: dict[str, Any]  # The fields of `rolloutd.BatchStats`.


class Evaluation(_Note, frozen=True, tag="evaluation"):
    task_name: str
    model_step: int
    result: dict[str, Any]  # The fields of `rolloutd.PastEvaluation`.


class Loss(_Note, frozen=True, tag="loss"):
    """Rollouts of these steps, both included, that could not be written."""

    first_step: int
    last_step: int
    rollouts: int
    reason: str


Note = Branch | Step | Evaluation | Loss


@dataclass
class Notes:
    """A history's notes by kind, each in the order of writing."""

    branches: dict[str, Branch] = field(default_factory=dict)  # By name. The last is the newest.
    steps: list[Step] = field(default_factory=list)
    evaluations: list[Evaluation] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)

    def add(self, notes: Iterable[Note]) -> None:
        for note in notes:
            match note:
                case Branch():
                    self.branches.setdefault(note.branch, note)  # Each new leader notes it again.
                case Step():
                    self.steps.append(note)
                case Evaluation():
                    self.evaluations.append(note)
                case Loss():
                    self.losses.append(note)

    def along(self, branch: Branch) -> "Notes":
        """What leads to the end of `branch`, with the last result of each evaluation."""
        evaluations = {
            (one.model_step, one.task_name): one
            for one in self.evaluations
            if branch.includes(one.branch, one.model_step)
        }
        return Notes(
            {name: self.branches[name] for name in branch.ends if name in self.branches},
            [one for one in self.steps if branch.includes(one.branch, one.train_step)],
            [evaluations[key] for key in sorted(evaluations)],
            [one for one in self.losses if branch.includes(one.branch, one.first_step)],
        )
