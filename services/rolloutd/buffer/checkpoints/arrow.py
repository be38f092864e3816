"""Rows to and from Arrow tables, with each per-token array as one numpy array. This blocks.

Arrow's own conversions would make a Python number of every token.
"""

from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

Row = dict[str, Any]


def struct(types: Mapping[str, pa.DataType]) -> pa.StructType:
    return pa.struct(list(types.items()))


def to_table(rows: Sequence[Row], types: Mapping[str, pa.DataType]) -> pa.Table:
    return pa.table({name: _array([row[name] for row in rows], types[name]) for name in types})


def to_rows(table: pa.Table) -> list[Row]:
    # Each column of a row group is nearly always one array, which needs no copy.
    batches = table.to_batches()
    return [row for own in batches for row in _rows({name: own[name] for name in own.schema.names})]


def _array(values: Sequence[Any], kind: Any) -> Any:
    if not _is_list(kind):
        return pa.array(values, kind)
    ends, inner = pa.array(np.cumsum([0, *map(len, values)]), pa.int32()), kind.value_type
    flat: Any
    if pa.types.is_struct(inner):
        rows = list(chain.from_iterable(values))
        fields = [_array([row[field.name] for row in rows], field.type) for field in inner]
        flat = pa.StructArray.from_arrays(fields, fields=list(inner))
    else:
        flat = pa.array(np.concatenate([np.empty(0, "int8"), *values]), inner)
    return pa.ListArray.from_arrays(ends, flat)


def _rows(arrays: Mapping[str, Any]) -> list[Row]:
    columns = map(_values, arrays.values())
    return [dict(zip(arrays, row, strict=True)) for row in zip(*columns, strict=True)]


def _values(array: Any) -> list[Any]:
    if not _is_list(array.type):
        return list(array.to_pylist())
    inner = array.values
    if pa.types.is_struct(inner.type):
        flat = _rows({field.name: inner.field(field.name) for field in inner.type})
    else:
        flat = inner.to_numpy()
    return [flat[start:end] for start, end in pairwise(array.offsets.to_pylist())]


def _is_list(kind: Any) -> bool:
    """Of numbers, or of structs that may hold such lists."""
    return pa.types.is_list(kind) and not pa.types.is_string(kind.value_type)
