"""The difference between two files of one size. It is exact, whatever the files hold.

A file is read as 16-bit words. For each block of words, a patch has the gaps between those that
changed, and what to add to each. A small step moves a bfloat16 to its neighbour, so both are small
numbers, and zstd removes most of their bytes.
"""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_BLOCK_WORDS = 1 << 20  # This bounds the memory that a file needs beside its own.
_HEAD = struct.Struct("<II")  # Of a block: how many words changed, and the bytes that follow.
_CHANGE = np.dtype([("gap", "<u4"), ("added", "<u2")])


def make(old: bytes, new: bytes) -> bytes:
    parts: list[bytes] = []
    for before, after in zip(_blocks(old), _blocks(new), strict=True):
        places = np.flatnonzero(before != after)
        changes = np.empty(len(places), _CHANGE)
        changes["gap"] = np.diff(places, prepend=0)
        changes["added"] = after[places] - before[places]
        # All first bytes, then all second bytes and so on, since like bytes compress best together.
        planes = changes.view(np.uint8).reshape(-1, _CHANGE.itemsize).T.tobytes()
        packed = pa.compress(planes, "zstd", asbytes=True)
        parts += _HEAD.pack(len(places), len(packed)), packed
    return b"".join(parts)


def apply(content: bytearray, patch: bytes | bytearray) -> None:
    """Raises `ValueError` for some damage. Only a checksum of the result finds all of it."""
    at = 0
    try:
        for block in _blocks(content):
            count, size = _HEAD.unpack_from(patch, at)
            if count > len(block):
                raise ValueError("it changes more words than there are")
            at += _HEAD.size + size
            packed = patch[at - size : at]
            planes = pa.decompress(packed, count * _CHANGE.itemsize, "zstd", asbytes=True)
            rows = np.frombuffer(planes, np.uint8).reshape(_CHANGE.itemsize, count).T
            changes = np.frombuffer(rows.tobytes(), _CHANGE)
            block[changes["gap"].cumsum(dtype=np.int64)] += changes["added"].astype(block.dtype)
    except (struct.error, OSError, IndexError) as error:  # zstd's errors come as OSError.
        raise ValueError(str(error)) from None


def _blocks(content: bytes | bytearray) -> Iterator[NDArray[Any]]:
    words = np.frombuffer(content, "u1" if len(content) % 2 else "<u2")
    return (words[at : at + _BLOCK_WORDS] for at in range(0, len(words), _BLOCK_WORDS))
