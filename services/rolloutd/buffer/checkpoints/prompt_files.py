"""A checkpoint's history of rows, and its added rows, as two Parquet files. This blocks.

`prompts.parquet` has a line for each row with a history. The columns are a stored format.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rolloutd.buffer.state.prompt_table import PromptTable
from rolloutd.buffer.state.row_history import DTYPE, EMPTY_PAGE, PAGE_ROWS, Outcome, as_array

PROMPTS_FILE, ADDED_FILE = "prompts.parquet", "added_prompts.parquet"

_PART_ROWS = 4_096 * PAGE_ROWS
_FIGURES: dict[str, pa.DataType] = {
    name: pa.from_numpy_dtype(DTYPE[name]) for name in DTYPE.names or ()
}
_KEYS: dict[str, pa.DataType] = {"task_name": pa.string(), "row": pa.int64()}
_PROMPTS = pa.schema(_KEYS | _FIGURES)
_ADDED = pa.schema(dict.fromkeys(("task_name", "request_id", "row_json"), pa.string()))


def write_prompts(folder: Path, tables: Mapping[str, PromptTable]) -> None:
    with pq.ParquetWriter(folder / PROMPTS_FILE, _PROMPTS) as writer:
        for name, table in tables.items():
            for part in sorted({page * PAGE_ROWS // _PART_ROWS for page in table.pages}):
                start = part * _PART_ROWS
                histories = as_array(table.pages, range(start, start + _PART_ROWS))
                (places,) = np.nonzero((histories["rollouts"] > 0) | histories["retired"])
                columns: dict[str, Any] = {"task_name": [name] * len(places), "row": start + places}
                columns |= {figure: histories[figure][places] for figure in _FIGURES}
                writer.write_table(pa.table(columns, _PROMPTS))
    with pq.ParquetWriter(folder / ADDED_FILE, _ADDED) as writer:
        lines = [
            (name, addition.request_id, row)
            for name, table in tables.items()
            for addition in table.additions.values()
            for row in addition.rows
        ]
        for start in range(0, len(lines), _PART_ROWS):
            parts = zip(*lines[start : start + _PART_ROWS], strict=True)
            writer.write_table(pa.table(dict(zip(_ADDED.names, parts, strict=True)), _ADDED))


def read_prompts(folder: Path, outcomes: Mapping[str, Sequence[Outcome]]) -> dict[str, PromptTable]:
    """By task. `outcomes` are those of the manifest."""
    tables: defaultdict[str, PromptTable] = defaultdict(PromptTable)
    with pq.ParquetFile(folder / PROMPTS_FILE) as file:
        for number in range(file.num_row_groups):
            if len(part := file.read_row_group(number, use_threads=False)):
                tables[part["task_name"][0].as_py()].pages |= _pages_of(part)
    added = pq.read_table(folder / ADDED_FILE, use_threads=False).to_pydict()
    lines = zip(*(added[name] for name in _ADDED.names), strict=True)
    for (name, request_id), own in groupby(lines, itemgetter(0, 1)):
        tables[name].add(request_id, [row for _, _, row in own])
    for name, waiting in outcomes.items():
        tables[name].outcomes = list(waiting)
    for table in tables.values():
        table.changes.clear()
    return dict(tables)


def _pages_of(part: pa.Table) -> dict[int, bytes]:
    """A row group holds whole pages of one task."""
    rows = part["row"].to_numpy()
    numbers, places = np.unique(rows // PAGE_ROWS, return_inverse=True)
    histories = np.zeros((len(numbers), PAGE_ROWS), DTYPE)
    for figure in _FIGURES:
        histories[figure][places, rows % PAGE_ROWS] = part[figure].to_numpy()
    data, size = histories.tobytes(), len(EMPTY_PAGE)
    return {n: data[i * size : (i + 1) * size] for i, n in enumerate(numbers.tolist())}
