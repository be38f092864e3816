"""Adds rollouts and notes to a history, each once. This blocks, and raises OSError.

A run names its entries `LEADER.NUMBER`, and hands them over in order until it hears that they are
written. The newest file has each leader's highest number, and changes together with its rows. So
whenever a writer is killed, the next one knows what to pass over.
"""

import math
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec
import pyarrow as pa

from rolloutd.history import parquet, rows
from rolloutd.history.layout import NOTES, ROLLOUTS, Note
from rolloutd.history.retention import Retention
from rolloutd.history.rows import Stamped
from rolloutd.history.store import File, Store

FULL_BYTES = 8 << 20
"""The newest file is written anew with more rows until it is so large."""

_FULL_NOTES_BYTES = 256 << 10
_LEADERS_KEPT = 20
_FREE_BYTES, _FREE_SHARE = 2 << 30, 0.1  # The smaller stays free, as Redis may share the disk.
_ENTRY = re.compile(r"(?P<leader>[0-9a-f]{8})\.(?P<number>[0-9]+)")


def write(location: str | Path, groups: Sequence[Stamped] = (), notes: Sequence[Note] = ()) -> None:
    """Adds these to a history that no run is writing. The groups get a file of their own."""
    Writer(Store(location), full_bytes=0).add(rows.to_table(groups), notes)


class Writer:
    """No other may change the history meanwhile. After an error, make a new one."""

    def __init__(self, store: Store, max_bytes: float = math.inf, full_bytes: int = FULL_BYTES):
        store.remove_unfinished()
        self._store, self._max_bytes = store, max_bytes
        self._full_bytes = min(full_bytes, max_bytes / 4)
        self._retention = Retention(store)
        self._files = {file.number: file for file in store.files()}
        self._note_files = {file.number: file for file in store.files(NOTES)}
        self._growing: pa.Table | None = None  # The rows of the newest file, unless it is full.
        self._written: dict[str, int] = {}
        self._notes: list[Note] = []  # Those of the newest file.
        if newest := _newest(self._files):
            footer = parquet.footer_of(store, newest)
            self._written = footer.written
            if newest.size < self._full_bytes and not footer.shrunk:
                self._growing = parquet.rows_of(store, newest)
        if newest := _newest(self._note_files):
            self._notes = store.notes_in(newest)

    @property
    def growing_bytes(self) -> int:
        """What the next rows would have to be written again with."""
        return 0 if self._growing is None else self._files[max(self._files)].size

    def add(self, table: pa.Table, notes: Sequence[Note]) -> None:
        is_new = [_is_new(str(entry), self._written) for entry in table["entry"].to_pylist()]
        if any(is_new):
            self._add_rows(table if all(is_new) else table.filter(is_new))
        noted = _highest({}, (note.entry for note in self._notes))
        if new := [note for note in notes if _is_new(note.entry, noted)]:
            self._add_notes(new)
        self._keep_within_bound()

    def _add_rows(self, table: pa.Table) -> None:
        self._written = _highest(self._written, map(str, table["entry"].unique().to_pylist()))
        number = max(self._files, default=0) + (self._growing is None)
        if self._growing is not None:
            table = pa.concat_tables([self._growing, table]).combine_chunks()
        content = parquet.encode(table, parquet.Footer(written=self._written))
        self._check_room(len(content))
        self._files[number] = self._put(ROLLOUTS, number, content)
        self._growing = table if len(content) < self._full_bytes else None

    def _add_notes(self, notes: Sequence[Note]) -> None:
        newest = _newest(self._note_files)
        grows = newest is not None and newest.size < _FULL_NOTES_BYTES
        self._notes = [*(self._notes if grows else ()), *notes]
        number = max(self._note_files, default=0) + (not grows)
        content = msgspec.json.Encoder().encode_lines(self._notes)
        self._note_files[number] = self._put(NOTES, number, content)

    def _put(self, kind: str, number: int, content: bytes) -> File:
        self._store.put(path := self._store.path(kind, number), content)
        return File(number, path, len(content), 0)

    def _check_room(self, size: int) -> None:
        if self._store.is_local:
            Path(self._store.root).mkdir(parents=True, exist_ok=True)
            disk = shutil.disk_usage(self._store.root)
            if disk.free - size < min(_FREE_BYTES, _FREE_SHARE * disk.total):
                raise OSError(f"its disk is nearly full, with {disk.free >> 20} MiB free")

    def _keep_within_bound(self) -> None:
        files, newest = self._files, max(self._files, default=0)
        room = self._max_bytes - sum(file.size for file in self._note_files.values())
        while sum(file.size for file in files.values()) > room:
            full = (f for f in files.values() if f.number != newest or self._growing is None)
            if (changed := self._retention.shrink_one(full, newest)) is None:
                return
            number, left = changed
            del files[number]
            files |= {number: left} if left else {}


def _newest(files: dict[int, File]) -> File | None:
    return files[max(files)] if files else None


def _is_new(entry: str, written: dict[str, int]) -> bool:
    match = _ENTRY.fullmatch(entry)
    return not match or int(match["number"]) > written.get(match["leader"], -1)


def _highest(written: dict[str, int], entries: Iterable[str]) -> dict[str, int]:
    matches = filter(None, map(_ENTRY.fullmatch, entries))
    highest = written | {match["leader"]: int(match["number"]) for match in matches}
    return dict(list(highest.items())[-_LEADERS_KEPT:])
