"""Adds rollouts and notes to a history, each once. This blocks, and raises OSError.

A run names its entries `LEADER.NUMBER`, and hands them over in order until it hears that they are
written. The newest file has each leader's highest number, and changes together with its rows. So
whenever a writer is killed, the next one knows what to pass over.

Files may be encoded side by side, in any process. Only the one `Writer` puts them, and in order.
"""

import math
import re
import shutil
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import msgspec
import pyarrow as pa

from rolloutd.history import parquet, rows
from rolloutd.history.layout import NOTES, ROLLOUTS, Note
from rolloutd.history.retention import Map, Retention, shrunk
from rolloutd.history.rows import Stamped
from rolloutd.history.store import File, Store

FULL_BYTES = 8 << 20
"""The newest file is written anew with more rows until it is so large."""

_FULL_NOTES_BYTES = 256 << 10
_LEADERS_KEPT = 20
_FREE_BYTES, _FREE_SHARE = 2 << 30, 0.1  # The smaller stays free, as Redis may share the disk.
_ENTRY = re.compile(r"(?P<leader>[0-9a-f]{8})\.(?P<number>[0-9]+)")


class Plan(NamedTuple):
    """How the rows of some entries are to be kept."""

    written: dict[str, int]  # What the history has already.
    footer: parquet.Footer  # For the file that they end.
    own_file_bytes: float  # So many in memory get a file to themselves.


class Prepared(NamedTuple):
    footer: parquet.Footer
    rows: pa.Table | bytes  # To add to the newest file, or a whole file.


def prepare(table: pa.Table, plan: Plan) -> Prepared:
    is_new = [_is_new(str(entry), plan.written) for entry in table["entry"].to_pylist()]
    table = shrunk(table if all(is_new) else table.filter(is_new), plan.footer.shrunk)
    if len(table) and table.nbytes >= plan.own_file_bytes:
        return Prepared(plan.footer, parquet.encode(table, plan.footer))
    return Prepared(plan.footer, table)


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
        self._footer = parquet.Footer()  # Of the newest file.
        self._notes: list[Note] = []  # Those of the newest file.
        if newest := _newest(self._files):
            self._footer = parquet.footer_of(store, newest)
            if newest.size < self._full_bytes and not self._footer.shrunk:
                self._growing = parquet.rows_of(store, newest)
        if newest := _newest(self._note_files):
            self._notes = store.notes_in(newest)

    @property
    def growing_bytes(self) -> int:
        """What the next rows would have to be written again with."""
        return 0 if self._growing is None else self._files[max(self._files)].size

    def add(self, table: pa.Table, notes: Sequence[Note]) -> None:
        """All the steps that follow, in this process."""
        (plan,) = self.plans([list(map(str, table["entry"].unique().to_pylist()))])
        self.add_rows([prepare(table, plan)])
        self.add_notes(notes)
        self.keep_within_bound(map)

    def plans(self, parts: Iterable[Iterable[str]], large_bytes: int = 0) -> list[Plan]:
        """For the next rows, whose entries these are. `large_bytes` is their size, if it is large.

        Many rows that would have to shrink as soon as they were written are written shrunk. So a
        fast run spends nothing on tokens that cannot stay, and leaves no heap of tiny files.
        """
        is_full = large_bytes and large_bytes > self._room
        times = self._retention.least_shrunk(self._full_files) if is_full else 0
        own_file_bytes = self._full_bytes / 2 if large_bytes else math.inf
        plans, before = list[Plan](), self._footer.written
        for entries in parts:
            written = _highest(plans[-1].footer.written if plans else before, entries)
            plans.append(Plan(before, parquet.Footer(times, written), own_file_bytes))
        return plans

    def add_rows(self, prepared: Iterable[Prepared]) -> None:
        """In the order of their plans."""
        for _, run in groupby(prepared, lambda one: isinstance(one.rows, bytes)):
            tables = []
            for footer, own in run:
                if isinstance(own, bytes):
                    self._growing = None
                    self._put_rows(footer, own)
                elif len(own):
                    tables.append(own)
            if tables:
                self._grow(footer, tables)

    def add_notes(self, notes: Sequence[Note]) -> None:
        noted = _highest({}, (note.entry for note in self._notes))
        if not (notes := [note for note in notes if _is_new(note.entry, noted)]):
            return
        newest = _newest(self._note_files)
        grows = newest is not None and newest.size < _FULL_NOTES_BYTES
        self._notes = [*(self._notes if grows else ()), *notes]
        number = max(self._note_files, default=0) + (not grows)
        content = msgspec.json.Encoder().encode_lines(self._notes)
        self._note_files[number] = self._put(NOTES, number, content)

    def keep_within_bound(self, spread: Map) -> None:
        while (excess := -self._room) > 0:
            newest = max(self._files, default=0)
            if not (left := self._retention.shrink(self._full_files, newest, excess, spread)):
                return
            self._files = {number: file for number, file in (self._files | left).items() if file}

    @property
    def _room(self) -> float:
        files = *self._files.values(), *self._note_files.values()
        return self._max_bytes - sum(file.size for file in files)

    @property
    def _full_files(self) -> list[File]:
        files = sorted(self._files.values())
        return files if self._growing is None else files[:-1]

    def _grow(self, footer: parquet.Footer, tables: list[pa.Table]) -> None:
        if self._growing is not None:
            tables = [self._growing, *tables]
            footer = parquet.Footer(min(footer.shrunk, self._footer.shrunk), footer.written)
        table = pa.concat_tables(tables).combine_chunks()
        self._put_rows(footer, content := parquet.encode(table, footer))
        self._growing = table if len(content) < self._full_bytes else None

    def _put_rows(self, footer: parquet.Footer, content: bytes) -> None:
        self._check_room(len(content))
        number = max(self._files, default=0) + (self._growing is None)
        self._files[number], self._footer = self._put(ROLLOUTS, number, content), footer

    def _put(self, kind: str, number: int, content: bytes) -> File:
        self._store.put(path := self._store.path(kind, number), content)
        return File(number, path, len(content), 0)

    def _check_room(self, size: int) -> None:
        if self._store.is_local:
            Path(self._store.root).mkdir(parents=True, exist_ok=True)
            disk = shutil.disk_usage(self._store.root)
            if disk.free - size < min(_FREE_BYTES, _FREE_SHARE * disk.total):
                raise OSError(f"its disk is nearly full, with {disk.free >> 20} MiB free")


def _newest(files: dict[int, File]) -> File | None:
    return files[max(files)] if files else None


def _is_new(entry: str, written: dict[str, int]) -> bool:
    match = _ENTRY.fullmatch(entry)
    return not match or int(match["number"]) > written.get(match["leader"], -1)


def _highest(written: dict[str, int], entries: Iterable[str]) -> dict[str, int]:
    matches = filter(None, map(_ENTRY.fullmatch, entries))
    highest = dict(written)
    for match in matches:
        highest[match["leader"]] = max(int(match["number"]), highest.get(match["leader"], -1))
    return dict(list(highest.items())[-_LEADERS_KEPT:])
