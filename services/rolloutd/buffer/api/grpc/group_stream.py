"""Sends stored groups without parsing them, in messages that any gRPC client accepts."""

from collections.abc import Iterable, Iterator, Sequence

from google.protobuf.message import Message

from rolloutd.core.packing import as_field
from rolloutd.core.payloads import in_pieces
from rolloutd.v1 import buffer_pb2 as pb

_MAX_MESSAGE_BYTES = 3 << 20  # Below the 4 MiB that any client accepts.

Streamed = Message | list[list[bytes]]
"""What a method that streams may yield: a response, or stored groups."""


def on_the_wire(item: Streamed) -> Iterable[bytes]:
    return group_messages(item) if isinstance(item, list) else [item.SerializeToString()]


def group_messages(serialized: Sequence[list[bytes]]) -> Iterator[bytes]:
    """Serialized responses for ProduceBatch, ReadBatch, Evaluate or QueryGroups.

    Those responses give `groups` and `group_fragment` the same field numbers.
    """
    waiting: list[bytes] = []
    size = 0
    for pieces in serialized:
        length = sum(map(len, pieces))
        if waiting and size + length > _MAX_MESSAGE_BYTES:
            yield _whole_groups(waiting)
            waiting, size = [], 0
        if length > _MAX_MESSAGE_BYTES:
            yield from _fragments(pieces, length)
        else:
            waiting += as_field(pb.Groups.GROUPS_FIELD_NUMBER, pieces)
            size += length
    if waiting:
        yield _whole_groups(waiting)


def _whole_groups(pieces: list[bytes]) -> bytes:
    return b"".join(as_field(pb.ProduceBatchResponse.GROUPS_FIELD_NUMBER, pieces))


def _fragments(pieces: list[bytes], length: int) -> Iterator[bytes]:
    for data in in_pieces(pieces):
        length -= len(data)
        fragment = pb.GroupFragment(data=data, last=not length)
        yield pb.ProduceBatchResponse(group_fragment=fragment).SerializeToString()
