"""Per-token arrays to and from their form on the wire and in Redis."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rolloutd.v1 import rollout_pb2 as pb

NOT_SAMPLED = -1
"""The model step of a token that no model sampled."""

ID_BYTES = 4
_ID, _LOGPROB = np.dtype("<i4"), np.dtype("<f4")


def pack_ids(ids: ArrayLike) -> bytes:
    return np.asarray(ids, _ID).tobytes()


def unpack_ids(data: bytes) -> NDArray[np.int32]:
    return np.frombuffer(data, _ID)


def pack_logprobs(logprobs: ArrayLike) -> bytes:
    return np.asarray(logprobs, _LOGPROB).tobytes()


def unpack_logprobs(data: bytes) -> NDArray[np.float32]:
    return np.frombuffer(data, _LOGPROB)


def pack_runs(values: ArrayLike) -> pb.Runs:
    return pb.Runs.FromString(serialized_runs(values))


def serialized_runs(values: ArrayLike) -> bytes:
    array = np.asarray(values, dtype=np.int32)
    if not array.size:
        return b""
    # Nearly always, all values are equal. Then the array ends with itself shifted by one value.
    if (data := array.tobytes()).endswith(data[:-ID_BYTES]):
        return _one_run(array.item(0), array.size)
    edges = [0, *(np.flatnonzero(array[1:] != array[:-1]) + 1).tolist(), array.size]
    runs = pb.Runs(values=array[edges[:-1]].tolist(), lengths=np.diff(edges).tolist())
    return runs.SerializeToString()


@lru_cache(maxsize=1 << 14)
def _one_run(value: int, length: int) -> bytes:
    return pb.Runs(values=[value], lengths=[length]).SerializeToString()


def unpack_runs(runs: pb.Runs) -> NDArray[np.int32]:
    values, lengths = runs.values, runs.lengths
    if len(values) == 1:  # Filling new memory would take longer than receiving the tokens does.
        length = lengths[0]
        return _filled(values[0], 1 << length.bit_length())[:length]
    return _read_only(np.array(values[:], dtype=np.int32).repeat(lengths[:]))


@lru_cache(maxsize=256)
def _filled(value: int, length: int) -> NDArray[np.int32]:
    return _read_only(np.full(length, value, dtype=np.int32))


def _read_only(array: NDArray[np.int32]) -> NDArray[np.int32]:
    array.flags.writeable = False
    return array


def pack_experts(experts: NDArray[np.integer[Any]]) -> pb.RoutedExperts:
    """Packs a [rows, layers, top_k] array in the smallest integer type that holds it."""
    low, high = int(experts.min(initial=0)), int(experts.max(initial=0))
    dtype = np.min_scalar_type(high if low >= 0 else min(low, -high - 1))
    return pb.RoutedExperts(
        data=experts.astype(dtype.newbyteorder("<")).tobytes(),
        dtype=dtype.name,
        layers=experts.shape[1],
        top_k=experts.shape[2],
    )


def unpack_experts(experts: pb.RoutedExperts) -> NDArray[np.integer[Any]]:
    flat = np.frombuffer(experts.data, dtype=np.dtype(experts.dtype).newbyteorder("<"))
    return flat.reshape(-1, experts.layers, experts.top_k)


def as_field(number: int, pieces: list[bytes]) -> list[bytes]:
    """Makes the pieces of a serialized message into field `number` of another, with no copy."""
    return [field_head(number, sum(map(len, pieces))), *pieces]


@lru_cache(maxsize=4096)
def field_head(number: int, length: int) -> bytes:
    """What goes before `length` bytes to make them field `number`."""
    head = []
    for value in number << 3 | 2, length:  # Each is a varint.
        while value > 0x7F:
            head.append(value & 0x7F | 0x80)
            value >>= 7
        head.append(value)
    return bytes(head)
