"""The per-token arrays of a sequence: the four that all have, and named columns.

A column describes itself on the wire, so storing, joining, checking, Parquet and tensors take any
name. Where a column has no value, as on a prompt or a tool's tokens, it is 0 or an empty list.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rolloutd.core import limits, packing
from rolloutd.core.ragged import Ragged
from rolloutd.errors import InvalidRequest
from rolloutd.v1 import rollout_pb2 as pb

Columns = dict[str, Any]
"""By name: a numpy array, or a `Ragged`."""

FIELDS = ("response_ids", "logprobs", "response_mask", "response_model_steps")

SAMPLING_MASK = "sampling_mask"
"""The ids that each token could have been sampled from. Its logprob is then over those alone."""

DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
_LONGEST_NAME = 100
_MOST_AXES = 4


def as_column(name: str, values: ArrayLike | Ragged) -> Any:
    """An array keeps its type. A list of floats becomes float32, as logprobs do."""
    if isinstance(values, Ragged):
        return Ragged(as_column(name, values.values), np.asarray(values.lengths))
    try:
        array = np.asarray(values)
    except ValueError:
        raise InvalidRequest(f"the entries of the column {name!r} must have one shape") from None
    if not array.ndim or array.dtype.name not in DTYPES:
        raise InvalidRequest(f"the column {name!r} must be an array of {', '.join(DTYPES)}")
    is_list_of_floats = isinstance(values, list | tuple) and array.dtype == np.float64
    try:
        with np.errstate(over="raise"):
            return array.astype(np.float32) if is_list_of_floats else array
    except FloatingPointError:
        raise InvalidRequest(f"the column {name!r} has a number too large for float32") from None


def filled(shape: tuple[int, ...], like: Any) -> Any:
    """A column with no values, for tokens in this shape."""
    if isinstance(like, Ragged):
        return Ragged(like.values[:0], np.zeros(shape, np.int32))
    return np.zeros((*shape, *like.shape[1:]), like.dtype)


def joined(parts: Sequence[Any]) -> Any:
    """The parts of one column, end to end."""
    if isinstance(parts[0], Ragged):
        return Ragged(joined([one.values for one in parts]), joined([one.lengths for one in parts]))
    return np.concatenate(parts)


def pack_columns(columns: Mapping[str, ArrayLike | Ragged]) -> list[pb.Column]:
    packed = []
    for name, values in columns.items():
        array, lengths = as_column(name, values), None
        if isinstance(array, Ragged):
            array, lengths = array.values, packing.pack_ids(array.lengths)
        data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
        dtype, shape = array.dtype.name, array.shape[1:]
        packed.append(pb.Column(name=name, data=data, dtype=dtype, shape=shape, lengths=lengths))
    return packed


def unpack_columns(columns: Iterable[pb.Column]) -> Columns:
    unpacked: Columns = {}
    for column in columns:
        array = np.frombuffer(column.data, _dtype(column)).reshape(-1, *column.shape)
        is_ragged = column.HasField("lengths")
        lengths = packing.unpack_ids(column.lengths)
        unpacked[column.name] = Ragged(array, lengths) if is_ragged else array
    return unpacked


def check_columns(given: Collection[pb.Column], length: int) -> None:
    """For those of a sequence whose response has `length` tokens. Raises ValueError."""
    if len(given) > limits.COLUMNS:
        raise ValueError(f"it has {len(given)} columns, over the limit of {limits.COLUMNS}")
    names = {column.name for column in given}
    if len(names) < len(given) or not all(0 < len(name) <= _LONGEST_NAME for name in names):
        raise ValueError(f"each column needs a name of its own, of 1 to {_LONGEST_NAME} characters")
    for column in given:
        name = f"the column {column.name!r}"
        if column.dtype not in DTYPES:
            raise ValueError(f"the dtype of {name} must be one of {', '.join(DTYPES)}")
        if 0 in column.shape or len(column.shape) > _MOST_AXES:
            raise ValueError(f"an entry of {name} may have {_MOST_AXES} axes, and no empty one")
        entries = len(column.data) / (math.prod(column.shape) * _dtype(column).itemsize)
        if column.HasField("lengths"):
            entries = _count_lists(column, name, entries)
        if entries != length:
            raise ValueError(f"{name} has {entries:g} entries, but response_ids has {length}")


def check_sampling_mask(mask: Any, ids: ArrayLike) -> None:
    """Each list must be empty, or hold its token once. Raises ValueError."""
    if not isinstance(mask, Ragged) or mask.dtype.kind != "i" or mask.values.min(initial=0) < 0:
        raise ValueError(f"the column {SAMPLING_MASK!r} must be a Ragged of token ids")
    found = np.flatnonzero(mask.values == np.repeat(ids, mask.lengths))
    tokens = np.searchsorted(np.cumsum(mask.lengths), found, side="right")
    if not np.array_equal(tokens, np.flatnonzero(mask.lengths)):
        raise ValueError(f"each list of {SAMPLING_MASK!r} must be empty, or hold its token once")


def _count_lists(column: pb.Column, name: str, numbers: float) -> int:
    if column.shape or len(column.lengths) % packing.ID_BYTES:
        raise ValueError(f"{name} has lengths, which take 4 bytes each and leave it no shape")
    lengths = packing.unpack_ids(column.lengths)
    if lengths.min(initial=0) < 0 or lengths.max(initial=0) > limits.LIST_NUMBERS:
        raise ValueError(f"each list of {name} must have 0 to {limits.LIST_NUMBERS} numbers")
    if (total := lengths.sum(dtype=np.int64)) != numbers:
        raise ValueError(f"{name} has {numbers:g} numbers, but its lengths add up to {total}")
    return len(lengths)


def as_lists(columns: Columns) -> dict[str, list[Any]]:
    """For JSON, which has no NaN or infinity: those become None."""

    def finite(own: Any) -> Any:
        if isinstance(own, Ragged):
            return Ragged(finite(own.values), own.lengths)
        return np.where(np.isfinite(own), own.astype(object), np.array(None))

    return {name: finite(own).tolist() for name, own in columns.items()}


def _dtype(column: pb.Column) -> np.dtype[Any]:
    return np.dtype(column.dtype).newbyteorder("<")
