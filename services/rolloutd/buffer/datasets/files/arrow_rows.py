"""Parquet and Arrow. They are unpacked into a file that can be read a row at a time."""

import json
import mmap
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from rolloutd.buffer.datasets.files.base import Columns


class ArrowRow(dict[str, Any]):
    def __init__(self, values: Columns, schema: pa.Schema) -> None:
        super().__init__(values)
        self._schema = schema

    def unpacked(self, name: str) -> Any:
        """A cell as it was before it was put in a table.

        A table gives each object the keys of all the others, as nulls, and keeps values of mixed
        types as JSON text.
        """
        return _unpacked(self[name], self._schema.field(name).type)


class ArrowRows:
    def __init__(
        self, schema: pa.Schema, batches: Iterable[pa.RecordBatch], spool: IO[bytes]
    ) -> None:
        sink: Any = spool
        with pa.ipc.new_stream(sink, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
        spool.flush()
        mapped = pa.py_buffer(mmap.mmap(spool.fileno(), 0, access=mmap.ACCESS_READ))
        self._schema = schema
        self._batches = list(pa.ipc.open_stream(mapped))
        self._starts = [0, *accumulate(map(len, self._batches))]

    def __len__(self) -> int:
        return self._starts[-1]

    def where(self, row: int) -> str:
        return f"row {row + 1}"

    def read(self, row: int) -> Columns:
        index = bisect_right(self._starts, row) - 1
        (values,) = self._batches[index].slice(row - self._starts[index], 1).to_pylist()
        return ArrowRow(values, self._schema)


def read_parquet(path: Path, spool: IO[bytes]) -> ArrowRows:
    with pq.ParquetFile(path) as file:
        return ArrowRows(file.schema_arrow, file.iter_batches(batch_size=8192), spool)


def read_arrow_stream(path: Path, spool: IO[bytes]) -> ArrowRows:
    """Reads Arrow's stream format, which Hugging Face's `datasets` saves."""
    with path.open("rb") as file, pa.ipc.open_stream(file) as stream:
        return ArrowRows(stream.schema, stream, spool)


def read_arrow_file(path: Path, spool: IO[bytes]) -> ArrowRows:
    """Reads Arrow's file format, also known as Feather."""
    with path.open("rb") as file, pa.ipc.open_file(file) as table:
        return ArrowRows(table.schema, map(table.get_batch, range(table.num_record_batches)), spool)


def _unpacked(value: Any, kind: Any) -> Any:
    if value is None:
        return None
    if getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads(value)
    if pa.types.is_struct(kind):
        given = (field for field in kind if value[field.name] is not None)
        return {field.name: _unpacked(value[field.name], field.type) for field in given}
    if pa.types.is_map(kind):
        return {name: _unpacked(inner, kind.item_type) for name, inner in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_unpacked(inner, kind.value_type) for inner in value]
    return value
