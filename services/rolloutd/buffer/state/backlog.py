"""What waits to be written to the history. An entry names pieces, and holds no tokens."""

import time
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from rolloutd.buffer.state.branches import FIRST
from rolloutd.buffer.state.lanes import Origin
from rolloutd.buffer.state.records import GroupRecord, RunRecord
from rolloutd.buffer.state.status import Status
from rolloutd.config import Config
from rolloutd.history.layout import Branch, Note, Outcome

_ENDS: dict[Status, Outcome] = {
    Status.ARCHIVED: "delivered",
    Status.FILTERED: "filtered",
    Status.FAILED: "failed",
    Status.DROPPED: "dropped",
}


class Ended(Struct, frozen=True, gc=False):
    group: GroupRecord  # With only the rollouts that are meant.
    outcome: Outcome
    branch: str
    train_step: int
    model_step: int
    trainable_from: int
    at: float  # Unix time.


class Entry(Struct, frozen=True, omit_defaults=True, gc=False):
    """It has one of `ended` and `note`."""

    name: str  # LEADER.NUMBER. See `history/writer.py`.
    number: int
    ended: Ended | None = None
    note: Note | None = None


def end_of(group: GroupRecord | None) -> Outcome | None:
    """What has become of a group's rollouts, if nothing more will."""
    if group and group.status is Status.COMPLETED and group.origin is Origin.EVAL:
        return "evaluated"
    return _ENDS.get(group.status) if group else None


def ended_by(
    old: GroupRecord | None, new: GroupRecord | None
) -> tuple[GroupRecord, Outcome] | None:
    """The rollouts that this change of a record ends, so that each is ended once."""
    if (new and new.status is Status.RUNNING) or end_of(old):
        return None
    if new and (outcome := end_of(new)):
        if outcome == "dropped":  # Any others never began, or have expired before.
            new = replace(new, rollouts=tuple(one for one in new.rollouts if one.payload))
        return (new, outcome) if new.rollouts else None
    kept = {one.rollout_id for one in new.rollouts if one.payload} if new else ()
    gone = [r for r in old.rollouts if r.finished and r.rollout_id not in kept] if old else ()
    if not (old and gone):
        return None
    has_expired = new and new.status is Status.EXPIRED
    status = Status.EXPIRED if has_expired else Status.DROPPED
    ended = replace(old, status=status, rollouts=tuple(gone), lease=None)
    return ended, "expired" if has_expired else "discarded"


class Backlog:
    """An entry is committed with the change that caused it. With no history, none is added."""

    def __init__(self, config: Config, leader: str, stored: Iterable[Entry]) -> None:
        self.entries = {entry.name: entry for entry in sorted(stored, key=lambda one: one.number)}
        self.changes: dict[str, Entry | None] = {}
        self.is_on = config.history is not None
        self._config, self._leader = config, leader
        self._number = max((entry.number for entry in self.entries.values()), default=0)
        self._branch = ""  # The last that was noted.
        if not self.is_on:
            self.remove(list(self.entries))

    def enter_branch(self, run: RunRecord) -> str:
        """Gives the name of the run's branch, and notes it if it is new."""
        name = run.branches[-1].name if run.branches else FIRST
        if name != self._branch:
            self._branch, config = name, self._config
            lineage = tuple((branch.name, branch.first_step) for branch in run.branches)
            if not lineage or lineage[0][1] > 1:
                lineage = ((FIRST, 1), *lineage)
            self.add_note(Branch(branch=name, lineage=lineage, run=config.run, model=config.model))
        return name

    def add_note(self, note: Note) -> None:
        if self.is_on:
            name = self._next_name()
            self._add(Entry(name, self._number, note=replace(note, entry=name, at=time.time())))

    def add_rollouts(
        self, run: RunRecord, group: GroupRecord, outcome: Outcome, trainable_from: int = 0
    ) -> None:
        if self.is_on:
            branch, model_step = self.enter_branch(run), run.weights.model_step
            step = model_step if group.origin is Origin.EVAL else run.next_step
            ended = Ended(group, outcome, branch, step, model_step, trainable_from, time.time())
            self._add(Entry(self._next_name(), self._number, ended))

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            if self.entries.pop(name, None):
                self.changes[name] = None

    def _next_name(self) -> str:
        self._number += 1
        return f"{self._leader}.{self._number}"

    def _add(self, entry: Entry) -> None:
        self.entries[entry.name] = self.changes[entry.name] = entry
