"""Sends stored groups without parsing them, in messages that any gRPC client accepts."""

from collections.abc import Iterator, Sequence

from rolloutd.core.packing import as_field
from rolloutd.v1 import buffer_pb2 as pb

_MESSAGE_BYTES = 1 << 20  # The fastest size, and well below the 4 MiB that any client accepts.
_MAX_MESSAGE_BYTES = 3 << 20


def group_messages(serialized: Sequence[list[bytes]]) -> Iterator[bytes]:
    """Serialized responses for ProduceBatch, Evaluate or QueryGroups.

    Those three responses give `groups` and `group_fragment` the same field numbers.
    """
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
