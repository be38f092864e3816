"""Sends stored groups without parsing them, in messages that any gRPC client accepts."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence

from rolloutd.buffer.state.records import GroupRecord
from rolloutd.buffer.store import codec
from rolloutd.buffer.store.payloads import Payloads
from rolloutd.core.packing import as_field
from rolloutd.v1 import buffer_pb2 as pb

_MESSAGE_BYTES = 1 << 20  # The fastest size, and well below the 4 MiB that any client accepts.
_MAX_MESSAGE_BYTES = 3 << 20
_MAX_GROUPS_A_READ = 256

Serialize = Callable[[GroupRecord, Mapping[str, bytes]], list[bytes]]


async def group_messages(
    payloads: Payloads, records: Sequence[GroupRecord], serialize: Serialize
) -> AsyncGenerator[bytes]:
    """Serialized responses. Each that carries groups numbers its fields as ProduceBatch's does."""
    parts = list(codec.in_parts(records, _MESSAGE_BYTES, _MAX_GROUPS_A_READ))
    reading = asyncio.ensure_future(payloads.read(parts[0] if parts else []))
    try:
        for part, following in zip(parts, [*parts[1:], []], strict=False):
            stored = await reading
            reading = asyncio.ensure_future(payloads.read(following))  # While this part is sent.
            pairs = zip(part, stored, strict=True)
            for message in _messages([serialize(record, own) for record, own in pairs]):
                yield message
    finally:
        reading.cancel()
        await asyncio.gather(reading, return_exceptions=True)


def _messages(serialized: Sequence[list[bytes]]) -> Iterator[bytes]:
    waiting: list[bytes] = []
    size = 0
    for pieces in serialized:
        length = sum(map(len, pieces))
        if waiting and size + length > _MAX_MESSAGE_BYTES:
            yield _whole_groups(waiting)
            waiting, size = [], 0
        if length > _MAX_MESSAGE_BYTES:
            yield from _fragments(b"".join(pieces))
        elif pieces:
            waiting += as_field(pb.Groups.GROUPS_FIELD_NUMBER, pieces)
            size += length
    if waiting:
        yield _whole_groups(waiting)


def _whole_groups(pieces: list[bytes]) -> bytes:
    return b"".join(as_field(pb.ProduceBatchResponse.GROUPS_FIELD_NUMBER, pieces))


def _fragments(data: bytes) -> Iterator[bytes]:
    for start in range(0, len(data), _MESSAGE_BYTES):
        end = start + _MESSAGE_BYTES
        fragment = pb.GroupFragment(data=data[start:end], last=end >= len(data))
        yield pb.ProduceBatchResponse(group_fragment=fragment).SerializeToString()
