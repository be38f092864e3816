"""The groups that a live run or a checkpoint holds, behind the same three methods."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rolloutd.buffer.checkpoints import manifest
from rolloutd.buffer.checkpoints.tables import read_whole_groups
from rolloutd.buffer.query.groups import find_in_checkpoint, selects_step
from rolloutd.buffer.query.syntax import parse
from rolloutd.client import Client
from rolloutd.core.group import Group, read_group
from rolloutd.core.results import GroupSummary
from rolloutd.errors import NotFound

_GROUPS_A_CALL = 64


class InRun:
    name = "the buffer"

    def __init__(self, buffer: Client) -> None:
        self._buffer = buffer

    def find(self, where: Any, newest: int | None = None) -> list[GroupSummary]:
        return self._buffer.query(where, limit=newest, order="-group_id").groups[::-1]

    def read(self, ids: list[int]) -> Iterator[list[Group]]:
        for start in range(0, len(ids), _GROUPS_A_CALL):
            yield self._buffer.get_groups(ids[start : start + _GROUPS_A_CALL])

    def steps(self) -> range:
        oldest = self._buffer.query({"status": "archived"}, limit=1, order="train_step").groups
        end = self._buffer.status().train_step + 1
        return range((oldest[0].train_step or end) if oldest else end, end)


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

    def steps(self) -> range:
        return range(self._manifest.train_step + 1, self._manifest.run.next_step)


def check_steps(where: Any, holder: InRun | InCheckpoint) -> None:
    """Refuses a query for steps that are gone, or only for steps that are yet to come."""
    query, held = parse(where), holder.steps()
    has = f"only the batches {held[0]} to {held[-1]}" if held else "no batch"
    if gone := [step for step in range(1, held.start) if selects_step(query, step)]:
        raise NotFound(
            f"the query asks for step {gone[-1]}, but {holder.name} holds {has}. To keep more, "
            "raise production.retain_batches, or set export in the config."
        )
    is_by_step = selects_step(query, 0) is not None and selects_step(query, None) is False
    if is_by_step and not any(selects_step(query, step) for step in held):
        raise NotFound(f"the query asks for no step that exists: {holder.name} holds {has}")
