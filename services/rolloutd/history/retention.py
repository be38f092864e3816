"""Keeps a history within its bound, by shrinking one file at a time. This blocks.

The next is the oldest of those that have shrunk least often. The first time, a file loses its token
arrays, and after that half of each step's groups. So no step is thinned while another has
tokens, and all are thinned alike. Files are deleted only when no step has a group to spare.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from hashlib import blake2b

import pyarrow as pa
from msgspec.structs import replace

from rolloutd.history import parquet
from rolloutd.history.rows import TOKEN_COLUMNS
from rolloutd.history.store import File, Store

_THINNED_APART = ["branch", "train_step", "task_name", "outcome"]


class Retention:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._shrunk: dict[int, float] = {}  # By file. Infinite if it can shrink no more.

    def shrink_one(self, files: Iterable[File], newest: int) -> tuple[int, File | None] | None:
        """Gives the number of the file that changed, and what is left of it. None if none can."""
        for file in sorted(files, key=lambda file: (self._times_shrunk(file), file.number)):
            if self._shrunk[file.number] < math.inf:
                return file.number, self._shrink(file)
            if file.number != newest:  # Its footer says what has been written.
                self._store.filesystem.delete_file(file.path)
                return file.number, None
        return None

    def _times_shrunk(self, file: File) -> float:
        if file.number not in self._shrunk:
            self._shrunk[file.number] = parquet.footer_of(self._store, file).shrunk
        return self._shrunk[file.number]

    def _shrink(self, file: File) -> File:
        footer = parquet.footer_of(self._store, file)
        table = parquet.rows_of(self._store, file, without=TOKEN_COLUMNS)
        kept = thinned(table) if footer.shrunk else table
        if footer.shrunk and len(kept) == len(table):
            self._shrunk[file.number] = math.inf
            return file
        content = parquet.encode(kept, replace(footer, shrunk=footer.shrunk + 1))
        self._store.put(file.path, content)
        self._shrunk[file.number] = footer.shrunk + 1
        return file._replace(size=len(content))


def thinned(table: pa.Table) -> pa.Table:
    """Half of the groups of each step, task and outcome. Their weights add up as before.

    A hash chooses them, since a dataset may alternate between two kinds of prompt.
    """
    rows = table.select([*_THINNED_APART, "entry", "weight"]).to_pylist()
    kinds = [tuple(row[name] for name in _THINNED_APART) for row in rows]
    entries: defaultdict[object, set[str]] = defaultdict(set)
    for kind, row in zip(kinds, rows, strict=True):
        entries[kind].add(row["entry"])
    chosen = {
        entry
        for own in entries.values()
        for entry in sorted(own, key=lambda e: blake2b(e.encode()).digest())[: (len(own) + 1) // 2]
    }
    weights: Counter[object] = Counter()
    kept_weights: Counter[object] = Counter()
    kept = []
    for number, (kind, row) in enumerate(zip(kinds, rows, strict=True)):
        weights[kind] += row["weight"]
        if row["entry"] in chosen:
            kept_weights[kind] += row["weight"]
            kept.append((number, kind, row["weight"]))
    raised = pa.array([own * weights[kind] / kept_weights[kind] for _, kind, own in kept])
    table = table.take([number for number, _, _ in kept])
    return table.set_column(table.column_names.index("weight"), "weight", raised)
