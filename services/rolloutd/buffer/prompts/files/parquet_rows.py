"""Parquet. It cannot be read a row at a time, so it is unpacked into a file that can."""

import mmap
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from rolloutd.buffer.prompts.files.base import Columns


class ParquetRows:
    def __init__(self, path: Path, spool: IO[bytes]) -> None:
        sink: Any = spool
        with pq.ParquetFile(path) as file, pa.ipc.new_stream(sink, file.schema_arrow) as writer:
            for batch in file.iter_batches(batch_size=8192):
                writer.write_batch(batch)
        spool.flush()
        mapped = pa.py_buffer(mmap.mmap(spool.fileno(), 0, access=mmap.ACCESS_READ))
        self._batches = list(pa.ipc.open_stream(mapped))
        self._starts = [0, *accumulate(map(len, self._batches))]

    def __len__(self) -> int:
        return self._starts[-1]

    def where(self, row: int) -> str:
        return f"row {row + 1}"

    def read(self, row: int) -> Columns:
        index = bisect_right(self._starts, row) - 1
        return self._batches[index].slice(row - self._starts[index], 1).to_pylist()[0]
