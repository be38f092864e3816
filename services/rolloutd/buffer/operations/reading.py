"""Reads stored groups without parsing them, one part ahead of whoever sends them."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence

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
    parts = list(codec.in_parts(records, _PART_BYTES, _PART_GROUPS))
    reading = asyncio.ensure_future(pieces.read(parts[0] if parts else []))
    try:
        for part, following in zip(parts, [*parts[1:], []], strict=False):
            stored = await reading
            reading = asyncio.ensure_future(pieces.read(following))  # While this part is sent.
            yield [serialize(record, own) for record, own in zip(part, stored, strict=True)]
    finally:
        reading.cancel()
        await asyncio.gather(reading, return_exceptions=True)
