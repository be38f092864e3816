"""Sends an outside producer's groups, in order.

With several buffers, the standbys stage the requests of a long put, and the leader only adds them.
A request that fails on that way goes to the leader whole.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from rolloutd.client.connection import Connection
from rolloutd.core.group import Group, write_group
from rolloutd.core.packing import as_field
from rolloutd.errors import Error, InvalidRequest, Unavailable
from rolloutd.v1 import buffer_pb2 as pb

_REQUEST_BYTES = 2 << 20
_IN_FLIGHT = 3  # One travels, the buffer checks one, and Redis stores one.


@dataclass
class _Request:
    request_id: str
    after_request_id: str = ""
    groups: list[bytes] = field(default_factory=list)  # Pieces of the serialized field.
    size: int = 0

    def serialized(self, *, in_turn: bool) -> bytes:
        """A request is in turn once the one before has been answered."""
        after = "" if in_turn else self.after_request_id
        head = pb.PutGroupsRequest(request_id=self.request_id, after_request_id=after)
        return b"".join([head.SerializeToString(), *self.groups])

    def for_staging(self, ticket: str) -> bytes:
        head = pb.StageGroupsRequest(request_id=self.request_id, ticket=ticket)
        return b"".join([head.SerializeToString(), *self.groups])


def put_groups(
    connection: Connection, groups: Iterable[Group], request_id: str, timeout: float | None
) -> pb.PutGroupsResponse:
    merged = pb.PutGroupsResponse()
    sent: deque[tuple[_Request, Any]] = deque()

    def call(request: _Request) -> pb.PutGroupsResponse:
        data = request.serialized(in_turn=True)
        response: pb.PutGroupsResponse = connection.call("PutGroups", data, timeout)
        return response

    def finish_oldest() -> None:
        request, attempt = sent.popleft()
        try:
            try:
                response = connection.finish(attempt)
                if isinstance(response, pb.StageGroupsResponse):
                    staged = pb.PutGroupsRequest(staged=response.staged).SerializeToString()
                    response = connection.finish(connection.begin("PutGroups", staged, timeout))
            except Unavailable:
                response = call(request)
        except Error as error:
            if not merged.group_ids:
                raise
            raise type(error)(
                f"{len(merged.group_ids)} groups are in. Of the rest: {error}"
            ) from None
        merged.MergeFrom(response)
        merged.replayed, merged.ticket = response.replayed, response.ticket

    try:
        for request in _requests(groups, request_id):
            if not sent and request.size < _REQUEST_BYTES:  # It is the only one.
                return call(request)
            if merged.ticket and connection.reaches_several():
                data = request.for_staging(merged.ticket)
                attempt = connection.begin("StageGroups", data, timeout, spread=True)
            else:
                attempt = connection.begin("PutGroups", request.serialized(in_turn=False), timeout)
            sent.append((request, attempt))
            if len(sent) == _IN_FLIGHT:
                finish_oldest()
        while sent:
            finish_oldest()
    finally:
        for _, attempt in sent:
            attempt.cancel()
    return merged


def _requests(groups: Iterable[Group], request_id: str) -> Iterator[_Request]:
    """The same groups always give the same requests, so that a repeat adds nothing."""
    request, number = _Request(request_id), 0
    for group in groups:
        if not isinstance(group, Group):
            raise InvalidRequest(f"groups must be rolloutd.Group, not {type(group).__name__}")
        pieces = as_field(pb.PutGroupsRequest.GROUPS_FIELD_NUMBER, write_group(group))
        request.groups += pieces
        request.size += sum(map(len, pieces))
        if request.size >= _REQUEST_BYTES:
            yield request
            number += 1
            request = _Request(f"{request_id}/{number}", request.request_id)
    if request.groups:
        yield request
