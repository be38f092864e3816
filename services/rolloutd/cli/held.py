"""The groups that a live run, a checkpoint or a history holds, behind the same methods."""

from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

from rolloutd.buffer.checkpoints import manifest
from rolloutd.buffer.checkpoints.tables import read_whole_groups
from rolloutd.buffer.query.groups import find_in_checkpoint, selects_step
from rolloutd.buffer.query.sql import as_condition
from rolloutd.buffer.query.syntax import parse
from rolloutd.client import Client
from rolloutd.core.group import Group, read_group
from rolloutd.core.results import GroupSummary
from rolloutd.errors import InvalidRequest, NotFound
from rolloutd.history.reading import Reading

_GROUPS_A_CALL = 64
_KEPT_BY_A_RUN = {"outcome": {"$in": ["delivered", "filtered", "failed", "dropped"]}}

Matches = tuple[int, Iterator[list[Group]]]  # How many there are, and the groups in parts.


class InRun:
    """With its history, if it keeps one."""

    name = "the buffer"

    def __init__(self, buffer: Client, branch: str = "") -> None:
        self._buffer, self._branch = buffer, branch

    def find(self, where: Any, newest: int | None = None) -> list[GroupSummary]:
        return self._buffer.query(where, limit=newest, order="-group_id").groups[::-1]

    def read(self, ids: list[int]) -> Iterator[list[Group]]:
        for start in range(0, len(ids), _GROUPS_A_CALL):
            yield self._buffer.get_groups(ids[start : start + _GROUPS_A_CALL])

    def matches(self, where: Any) -> Matches:
        is_live = _is_live_query(where) and not self._branch
        held = self.find(where) if is_live else []  # First, as groups move from there to the other.
        past = self._past(_for_history(where), limit=None, is_needed=not is_live)
        written = {(one.group_id, one.status) for one in past}
        ids = [one.group_id for one in held if (one.group_id, one.status) not in written]

        def read() -> Iterator[list[Group]]:
            for start in range(0, len(past), _GROUPS_A_CALL):
                part = {"entry": {"$in": [one.entry for one in past[start:][:_GROUPS_A_CALL]]}}
                groups = self._buffer._whole(part, self._branch, None, history=True)
                yield sorted(groups, key=attrgetter("group_id"))
            yield from self.read(ids)

        return len(past) + len(ids), read()

    def steps(self) -> range:
        delivered = {"status": "archived"}
        ends = self._past(delivered, limit=1, order="train_step")
        if self._branch:
            ends += self._past(delivered, limit=1, order="-train_step")
            return _between([one.train_step for one in ends])
        ends += self._buffer.query(delivered, limit=1, order="train_step").groups
        end = self._buffer.status().train_step + 1
        return range(min((one.train_step or end for one in ends), default=end), end)

    def model(self) -> str:
        return self._buffer.status().model

    def _past(self, where: Any, *, is_needed: bool = False, **page: Any) -> list[GroupSummary]:
        try:
            return self._buffer.query(where, history=True, branch=self._branch, **page).groups
        except NotFound:  # The run keeps no history, or has no such branch.
            if is_needed or self._branch:
                raise
            return []


class InHistory:
    name = "the history"

    def __init__(self, reading: Reading, branch: str) -> None:
        self._reading, self._branch = reading, branch

    def matches(self, where: Any) -> Matches:
        condition = as_condition(parse(_for_history(where), of_history=True))
        parts = self._reading.locate(condition, self._branch)
        groups = ([read_group(one.group) for one in self._reading.read(part)] for part in parts)
        return sum(len(part.entries) for part in parts), groups

    def steps(self) -> range:
        return _between([one.train_step for one in self._reading.notes_along(self._branch).steps])

    def model(self) -> str:
        return branch.model if (branch := self._reading.branch(self._branch)) else ""


class InCheckpoint:
    name = "the checkpoint"

    def __init__(self, folder: Path) -> None:
        if not (folder / manifest.FILE_NAME).exists():
            raise NotFound(f"{folder} is no checkpoint: it has no {manifest.FILE_NAME}")
        self._folder, self._manifest = folder, manifest.read_manifest(folder)
        manifest.verify(folder, self._manifest)

    def find(self, where: Any, newest: int | None = None) -> list[GroupSummary]:
        return find_in_checkpoint(self._folder, parse(where))[-(newest or 0) :]

    def read(self, ids: list[int]) -> Iterator[list[Group]]:
        wanted = set(ids)
        for part in read_whole_groups(self._folder):
            yield [read_group(group) for group in part if group.group_id in wanted]

    def matches(self, where: Any) -> Matches:
        return len(ids := [one.group_id for one in self.find(where)]), self.read(ids)

    def steps(self) -> range:
        return range(self._manifest.train_step + 1, self._manifest.run.next_step)

    def model(self) -> str:
        return ""


Holder = InRun | InCheckpoint | InHistory


def _is_live_query(where: Any) -> bool:
    """Whether it has no field that only a history knows."""
    parse(where, of_history=True)
    try:
        parse(where)
    except InvalidRequest:
        return False
    return True


def _for_history(where: Any) -> Any:
    """A live run's query finds a live run's kinds of groups: no evaluation's, and no lost tries."""
    return {"$and": [where, _KEPT_BY_A_RUN]} if _is_live_query(where) else where


def _between(steps: list[Any]) -> range:
    return range(min(steps), max(steps) + 1) if steps else range(1, 1)


def check_steps(where: Any, holder: Holder) -> None:
    """Refuses a query for steps that are gone, or only for steps that are yet to come."""
    query, held = parse(where, of_history=True), holder.steps()
    has = f"only the batches {held[0]} to {held[-1]}" if held else "no batch"
    if gone := [step for step in range(1, held.start) if selects_step(query, step)]:
        raise NotFound(
            f"the query asks for step {gone[-1]}, but {holder.name} holds {has}. To keep more, "
            "leave history on in the config, or raise production.retain_batches."
        )
    is_by_step = selects_step(query, 0) is not None and selects_step(query, None) is False
    if is_by_step and not any(selects_step(query, step) for step in held):
        raise NotFound(f"the query asks for no step that exists: {holder.name} holds {has}")
