"""A file of rollouts as bytes, with what its footer says of it. This blocks."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from rolloutd.history.rows import SCHEMA
from rolloutd.history.store import File, Store

_KEY = b"rolloutd"
_ROW_GROUP_BYTES = 32 << 20  # In memory. To open one group, a reader decodes this much.
_WITH_STATISTICS = ["entry", "branch", "outcome", "train_step", "task_name", "row", "group_id"]
_WITH_DICTIONARY = ["branch", "outcome", "origin", "task_name", "status", "group_status"]
# Numbers compress best with their first bytes together, then their second ones, and so on.
_ENCODINGS = {
    f"{owner}{name}.list.element": "BYTE_STREAM_SPLIT"
    for owner in ("", "sequences.list.element.")
    for name in ("response_ids", "logprobs")
}
# Only text gains from a higher level of zstd than the lowest, which takes half the time.
_LEVELS = {f.name: 3 for f in SCHEMA if pa.types.is_string(f.type)}


class Footer(msgspec.Struct, frozen=True):
    shrunk: int = 0  # How often. See `retention.py`.
    written: dict[str, int] = {}  # See `writer.py`.


def encode(table: pa.Table, footer: Footer) -> bytes:
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        SCHEMA,
        compression="zstd",
        compression_level=_LEVELS,
        use_dictionary=_WITH_DICTIONARY,  # type: ignore[arg-type]
        column_encoding=_ENCODINGS,
        write_statistics=_WITH_STATISTICS,
        store_schema=False,
    ) as writer:
        writer.write_table(table, len(table) * _ROW_GROUP_BYTES // (table.nbytes + 1) + 1)
        writer.add_key_value_metadata({_KEY.decode(): msgspec.json.encode(footer).decode()})
    return sink.getvalue().to_pybytes()


def footer_of(store: Store, file: File) -> Footer:
    with _opened(store, file) as opened:
        return msgspec.json.decode((opened.metadata.metadata or {}).get(_KEY, b"{}"), type=Footer)


def rows_of(store: Store, file: File, without: tuple[str, ...] = ()) -> pa.Table:
    """The columns in `without` are null, as are any that came after the file was written."""
    with _opened(store, file) as opened:
        names = [name for name in opened.schema_arrow.names if name not in without]
        found = opened.read(names, use_threads=False)
    columns = [found[f.name] if f.name in names else pa.nulls(len(found), f.type) for f in SCHEMA]
    return pa.table(columns, schema=SCHEMA)


@contextmanager
def _opened(store: Store, file: File) -> Iterator[pq.ParquetFile]:
    try:
        with store.filesystem.open_input_file(file.path) as source:
            yield pq.ParquetFile(source)
    except pa.ArrowInvalid as error:
        raise OSError(f"{file.path} is damaged, so move it away: {error}") from None
