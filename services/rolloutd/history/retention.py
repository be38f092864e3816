"""Keeps a history within its bound, by shrinking its files. This blocks.

The next is the oldest of those that have shrunk least often. The first time, a file loses its token
arrays, and after that half of each step's groups. So no step is thinned while another has
tokens, and all are thinned alike. Files are deleted only when no step has a group to spare.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import partial
from hashlib import blake2b
from typing import Any

import pyarrow as pa
from msgspec.structs import replace

from rolloutd.history import parquet
from rolloutd.history.rows import SCHEMA, TOKEN_COLUMNS
from rolloutd.history.store import File, Store

Map = Callable[[Callable[[Any], Any], list[Any]], Iterable[Any]]
"""As the built-in `map`, but perhaps in other processes."""

_THINNED_APART = ["branch", "train_step", "task_name", "outcome"]
_SHARE_FREED = 0.4  # Nearly always more, so that one round of shrinking is enough.


class Retention:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._shrunk: dict[int, float] = {}  # By file. Infinite if it can shrink no more.

    def least_shrunk(self, files: Iterable[File]) -> int:
        """How often all of those that still can have shrunk."""
        return int(min(filter(math.isfinite, map(self._times_shrunk, files)), default=0))

    def shrink(
        self, files: Collection[File], newest: int, excess: float, spread: Map
    ) -> dict[int, File | None]:
        """Frees about `excess` bytes, side by side. Gives what is left of the files it took."""
        least, chosen = min(map(self._times_shrunk, files), default=0), list[File]()
        for file in sorted(files):
            is_needed = least == math.inf and file.number == newest  # Its footer says what is in.
            if excess > 0 and self._shrunk[file.number] == least and not is_needed:
                chosen.append(file)
                excess -= file.size * (1 if least == math.inf else _SHARE_FREED)
        left: dict[int, File | None] = dict.fromkeys(file.number for file in chosen)
        if least == math.inf:
            for file in chosen:
                self._store.filesystem.delete_file(file.path)
            return left
        for file, content in zip(chosen, spread(partial(_next, self._store), chosen), strict=True):
            if content:
                self._store.put(file.path, content)
            self._shrunk[file.number] = least + 1 if content else math.inf
            left[file.number] = file._replace(size=len(content) or file.size)
        return left

    def _times_shrunk(self, file: File) -> float:
        if file.number not in self._shrunk:
            self._shrunk[file.number] = parquet.footer_of(self._store, file).shrunk
        return self._shrunk[file.number]


def shrunk(table: pa.Table, times: int) -> pa.Table:
    """The rows as a file that has shrunk so often holds them. Some may have shrunk already."""
    if not times:
        return table
    columns = [
        pa.nulls(len(table), f.type) if f.name in TOKEN_COLUMNS else table[f.name] for f in SCHEMA
    ]
    return _thinned(pa.table(columns, schema=SCHEMA), times - 1)


def _next(store: Store, file: File) -> bytes:
    """The file once it has shrunk again. Empty if it cannot."""
    footer, table = parquet.footer_of(store, file), parquet.rows_of(store, file, TOKEN_COLUMNS)
    kept = shrunk(table, footer.shrunk + 1)
    if footer.shrunk and len(kept) == len(table) == len(_thinned(table, math.inf)):
        return b""
    return parquet.encode(kept, replace(footer, shrunk=footer.shrunk + 1))


def _thinned(table: pa.Table, halvings: float) -> pa.Table:
    """Some groups of each step, task and outcome. Their weights add up as before.

    A hash chooses them, since a dataset may alternate between two kinds of prompt. A row's weight
    shows how many halvings it has been through.
    """
    if not (halvings and len(table)):
        return table
    rows = table.select([*_THINNED_APART, "entry", "weight"]).to_pylist()
    kinds = [(round(math.log2(row["weight"])), *map(row.get, _THINNED_APART)) for row in rows]
    entries: defaultdict[tuple[Any, ...], set[str]] = defaultdict(set)
    for kind, row in zip(kinds, rows, strict=True):
        entries[kind].add(row["entry"])
    chosen: set[str] = set()
    for (done, *_), own in entries.items():
        count = max(1, math.ceil(len(own) / 2 ** max(0, halvings - done)))
        chosen.update(sorted(own, key=lambda entry: blake2b(entry.encode()).digest())[:count])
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
