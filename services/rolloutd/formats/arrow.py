"""rollout.proto as Arrow columns, for checkpoints and exports. This blocks.

Each field of a message is a column of its name, so a new field needs nothing here. Files are a
stored format: a column that one lacks reads as the field's default, and others are passed over.

Conversions go column by column. Arrow's own would make a Python number of every token.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import cache
from itertools import chain, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from rolloutd.core import packing

M = TypeVar("M", bound=Message)
Types = Mapping[str, pa.DataType]


class _Form(NamedTuple):
    """How a field's value becomes that of its column, and back."""

    type: pa.DataType
    unpack: Callable[[Any], Any] | None = None
    pack: Callable[[Any], Any] | None = None


_IDS = _Form(pa.list_(pa.int32()), packing.unpack_ids, packing.pack_ids)
_RUNS = _Form(
    _IDS.type, packing.unpack_runs, lambda own: packing.pack_runs(own) if len(own) else None
)
_NUMBERS = _Form(
    pa.map_(pa.string(), pa.float64()),
    lambda own: sorted(own.items()) if own else [],
    lambda own: dict(own or ()),
)
_BY_NAME = {
    "prompt_ids": _IDS,
    "response_ids": _IDS,
    "logprobs": _Form(pa.list_(pa.float32()), packing.unpack_logprobs, packing.pack_logprobs),
    "response_mask": _RUNS,
    "response_model_steps": _RUNS,
    "reward_parts": _NUMBERS,
    "role_rewards": _NUMBERS,
    "attempts": _Form(pa.int64()),
}
# Some readers of Parquet know no unsigned integers.
_BY_TYPE: Mapping[int, pa.DataType] = {
    FieldDescriptor.TYPE_BOOL: pa.bool_(),
    FieldDescriptor.TYPE_BYTES: pa.large_binary(),
    FieldDescriptor.TYPE_DOUBLE: pa.float64(),
    FieldDescriptor.TYPE_INT64: pa.int64(),
    FieldDescriptor.TYPE_STRING: pa.string(),
    FieldDescriptor.TYPE_UINT32: pa.int32(),
    FieldDescriptor.TYPE_UINT64: pa.int64(),
}


def types_of(kind: type[Message]) -> dict[str, pa.DataType]:
    return {field.name: _form(field).type for field in kind.DESCRIPTOR.fields}


def struct(types: Types) -> pa.StructType:
    return pa.struct(list(types.items()))


def columns_of(
    messages: Sequence[Message], kind: type[Message], only: Container[str] | None = None
) -> dict[str, list[Any]]:
    """The values of each field, as `to_table` takes them."""
    fields = (field for field in kind.DESCRIPTOR.fields if only is None or field.name in only)
    return {field.name: _column(messages, field) for field in fields}


def to_table(columns: Mapping[str, Sequence[Any]], types: Types) -> pa.Table:
    """A list of numbers may be a numpy array, and a struct is a dict."""
    return pa.table({name: _array(columns[name], kind) for name, kind in types.items()})


def to_messages(table: pa.Table, kind: type[M]) -> list[M]:
    batches = table.to_batches()  # A row group is nearly always one, which needs no copy.
    return [kind(**row) for own in batches for row in _rows(own.to_struct_array(), kind.DESCRIPTOR)]


@cache
def _form(field: Any) -> _Form:
    if field.name in _BY_NAME:
        return _BY_NAME[field.name]
    if field.enum_type:  # Its name in lower case, without the enum's own, or null if unspecified.
        prefix = field.enum_type.values_by_number[0].name.removesuffix("UNSPECIFIED")
        values = field.enum_type.values
        names = {one.number: one.name.removeprefix(prefix).lower() for one in values if one.number}
        return _Form(pa.string(), names.get, lambda name: prefix + (name or "unspecified").upper())
    inner = field.message_type
    one = struct(types_of(GetMessageClass(inner))) if inner else _BY_TYPE[field.type]
    return _Form(pa.list_(one) if field.is_repeated else one)


def _column(messages: Sequence[Any], field: Any) -> list[Any]:
    values = [getattr(message, field.name) for message in messages]
    if unpack := _form(field).unpack:
        return list(map(unpack, values))
    if field.is_repeated:
        if not field.message_type:
            return [own[:] for own in values]
        return [_as_dicts(own, field) if own else [] for own in values]
    if not field.has_presence:
        return values
    pairs = zip(values, (message.HasField(field.name) for message in messages), strict=True)
    if field.message_type:
        return [_as_dicts([own], field)[0] if is_set else None for own, is_set in pairs]
    return [own if is_set else None for own, is_set in pairs]


def _as_dicts(messages: Sequence[Message], field: Any) -> list[dict[str, Any]]:
    columns = columns_of(messages, GetMessageClass(field.message_type))
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _array(values: Sequence[Any], kind: Any) -> Any:
    if not (pa.types.is_list(kind) or pa.types.is_struct(kind)):
        return pa.array(values, kind)
    nulls = pa.array([own is None for own in values], pa.bool_())
    if nulls.true_count == len(values):
        return pa.nulls(len(values), kind)
    if pa.types.is_struct(kind):
        inner = [_array([own and own[one.name] for own in values], one.type) for one in kind]
        return pa.StructArray.from_arrays(inner, fields=list(kind), mask=nulls)
    present = [own for own in values if own is not None]
    ends = np.cumsum([0, *(0 if own is None else len(own) for own in values)])
    if present and isinstance(present[0], np.ndarray):
        flat = pa.array(np.concatenate(present), kind.value_type)
    else:
        flat = _array(list(chain.from_iterable(present)), kind.value_type)
    return pa.ListArray.from_arrays(pa.array(ends, pa.int32()), flat, mask=nulls)


def _rows(structs: Any, described: Any) -> list[Any]:
    """For each struct, the arguments that make its message. None for a null."""
    arrays = {name: structs.field(name) for name in structs.type.names}
    fields = [one for one in described.fields if one.name in arrays and _is_used(arrays[one.name])]
    names, columns = [one.name for one in fields], [_values(arrays[f.name], f) for f in fields]
    rows = zip(structs.is_valid().to_pylist(), *columns, strict=True)
    return [dict(zip(names, row, strict=True)) if is_set else None for is_set, *row in rows]


def _is_used(array: Any) -> bool:
    """Most runs never set most fields, and each would cost time for every rollout."""
    is_list = pa.types.is_list(array.type) or pa.types.is_map(array.type)
    return bool(array.null_count < len(array) and (not is_list or len(array.values)))


def _values(array: Any, field: Any) -> list[Any]:
    pack = _form(field).pack
    if pa.types.is_struct(array.type):
        return _rows(array, field.message_type)
    if pa.types.is_list(array.type) and (pack or field.message_type):
        flat = array.values.to_numpy() if pack else _rows(array.values, field.message_type)
        values = [flat[start:end] for start, end in pairwise(array.offsets.to_pylist())]
    else:
        values = array.to_pylist()
    return list(map(pack, values)) if pack else values
