"""Adds rollouts and notes to a history. This blocks."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from rolloutd.history import rows
from rolloutd.history.layout import NOTES, ROLLOUTS, Note
from rolloutd.history.rows import Stamped
from rolloutd.history.store import Store


def write(location: str | Path, groups: Sequence[Stamped] = (), notes: Sequence[Note] = ()) -> None:
    """Adds these to a history that no run is writing."""
    store = Store(location)
    if groups:
        sink = pa.BufferOutputStream()
        pq.write_table(rows.to_table(groups), sink, compression="zstd")
        store.put(store.path(ROLLOUTS, len(store.files()) + 1), sink.getvalue().to_pybytes())
    if notes:
        lines = msgspec.json.Encoder().encode_lines(notes)
        store.put(store.path(NOTES, len(store.files(NOTES)) + 1), lines)
