"""Reads stored groups without parsing them, one part ahead of whoever sends them."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing

from rolloutd.buffer.state.records import GroupRecord
from rolloutd.buffer.store import codec
from rolloutd.buffer.store.pieces import Pieces

_PART_BYTES, _PART_GROUPS = 1 << 20, 64  # The caller parses one part while the next is read.

SerializedGroups = list[list[bytes]]
"""For each group, pieces that join into a rolloutd.v1.Group."""

Serialize = Callable[[GroupRecord, Mapping[str, bytes]], list[bytes]]


async def read_groups(
    pieces: Pieces, records: Sequence[GroupRecord], serialize: Serialize
) -> AsyncGenerator[SerializedGroups]:
    parts = codec.in_parts(records, _PART_BYTES, _PART_GROUPS)
    async with aclosing(pieces.read_ahead(parts)) as stored:
        async for pairs in stored:
            yield [serialize(*pair) for pair in pairs]
