"""Sends an outside producer's groups."""

from collections.abc import Iterable, Iterator

from rolloutd.client.connection import Connection
from rolloutd.data import Group, write_group
from rolloutd.packing import as_field
from rolloutd.v1 import buffer_pb2 as pb
from rolloutd.v1 import rollout_pb2

_REQUEST_BYTES = 2 << 20


def put_groups(
    connection: Connection, groups: Iterable[Group], request_id: str, timeout: float | None
) -> pb.PutGroupsResponse:
    """One request is out at a time, which keeps the order. The next is encoded meanwhile."""
    merged, requests = pb.PutGroupsResponse(), _requests(groups, request_id)
    ready: list[bytes] = []

    def encode_next() -> None:
        if not ready and (request := next(requests, None)):
            ready.append(request)

    encode_next()
    while ready:
        request = ready.pop()
        is_last = len(request) < _REQUEST_BYTES
        response = connection.call("PutGroups", request, timeout, None if is_last else encode_next)
        merged.MergeFrom(response)
        merged.replayed = response.replayed
    return merged


def _requests(groups: Iterable[Group], request_id: str) -> Iterator[bytes]:
    """The same groups always give the same requests, so that a repeat adds nothing.

    Each group is serialized by itself, as protobuf is several times slower on a large message.
    """
    pieces, size, number = [pb.PutGroupsRequest(request_id=request_id).SerializeToString()], 0, 0
    for group in groups:
        write_group(group, message := rollout_pb2.Group())
        pieces += as_field(pb.PutGroupsRequest.GROUPS_FIELD_NUMBER, [message.SerializeToString()])
        size += len(pieces[-1])
        if size >= _REQUEST_BYTES:
            yield b"".join(pieces)
            size, number = 0, number + 1
            pieces = [pb.PutGroupsRequest(request_id=f"{request_id}/{number}").SerializeToString()]
    if len(pieces) > 1:
        yield b"".join(pieces)
