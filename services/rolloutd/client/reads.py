"""Reads a batch from several buffers side by side, once the leader has named its parts."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from rolloutd.client import streams
from rolloutd.client.connection import Connection
from rolloutd.errors import Unavailable
from rolloutd.v1 import buffer_pb2 as pb

_IN_FLIGHT = 8

Read = Callable[[Any], streams.Received]


def read_batch(
    connection: Connection, request: pb.ProduceBatchRequest, read: Read, timeout: float | None
) -> streams.Received:
    """A part that a standby fails to give comes from the leader, and at worst all of them do."""
    began = time.monotonic()

    def left() -> float | None:
        return None if timeout is None else began + timeout - time.monotonic()

    request.names_only = connection.reaches_several()
    first = connection.stream("ProduceBatch", request, read, timeout)
    try:
        first.groups.items += _read_parts(connection, first.parts, left)
    except Unavailable:  # Only the leader knows whether the batch is damaged, or has left.
        request.names_only = False
        again = connection.stream("ProduceBatch", request, read, left())
        if first.summary and again.summary:
            again.summary.replayed &= first.summary.replayed
        return again
    return first


def _read_parts(
    connection: Connection, parts: Sequence[pb.ReadBatchRequest], left: Callable[[], float | None]
) -> list[Any]:
    groups: list[Any] = []
    waiting, begun = iter(parts), deque[Any]()
    try:
        for part in parts:
            for following in islice(waiting, _IN_FLIGHT - len(begun)):
                begun.append(connection.begin("ReadBatch", following, left(), spread=True))
            try:
                received = connection.finish(begun.popleft(), streams.receive)
            except Unavailable:
                from_leader = connection.begin("ReadBatch", part, left())
                received = connection.finish(from_leader, streams.receive)
            groups += received.groups.items
    finally:
        for call in begun:
            call.cancel()
    return groups
