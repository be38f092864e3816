"""The messages between the service and a plugin process: msgpack, each after its length."""

import asyncio
import socket
import struct
from contextlib import suppress
from typing import Any, Literal, TypeVar

import msgspec

from rolloutd.plugins.judges.base import Evidence, Place, Traits
from rolloutd.plugins.judges.results import Score

T = TypeVar("T")

_HEADER = struct.Struct("<Q")


class Spec(msgspec.Struct):
    """A filter, or a judge that has no parts."""

    kind: Literal["judge", "filter"]
    task_name: str
    plugin: dict[str, Any]  # As in the config.
    place: Place = Place()


class Setup(msgspec.Struct):
    """The first message, which the launcher reads."""

    folder: str
    specs: dict[int, Spec]  # By the number that calls give.
    sources: dict[str, bytes]  # The user's files as the service first read them, by path.
    env: dict[bytes, bytes]


class _MayFail(msgspec.Struct):
    error: str = ""

    def __post_init__(self) -> None:
        self.error = self.error.encode(errors="replace").decode()  # msgpack takes no surrogate.


class Ready(_MayFail):
    """The answer to a Setup."""

    traits: dict[int, Traits] = {}


class Call(msgspec.Struct):
    plugin: int
    group: bytes  # A rolloutd.v1.Group.
    evidence: dict[int, Evidence]  # By rollout id.
    timeout_s: float
    is_async: bool = False  # The process times the call itself, and may take others meanwhile.
    id: int = 0

    @property
    def silence_s(self) -> float:
        """A process that has this call and sends nothing for so long is stuck."""
        return 1.1 * self.timeout_s + 1 if self.is_async else self.timeout_s


class Outcome(_MayFail):
    timed_out: bool = False
    retry_after_s: float | None = None  # In an outage: the pause that was asked for, or 0.
    server_failed: bool = False  # The fault may be the server's, or due to this call alone.
    refused: bool = False  # The server found fault with the request.
    scores: list[Score] = []
    keep: bool = False


class Answer(msgspec.Struct):
    call_id: int
    outcome: Outcome | None  # None says that the call is waiting, so the process is free for more.


def overran(timeout_s: float) -> Outcome:
    return Outcome(f"did not finish within {timeout_s:g} s", timed_out=True)


def frame(message: Setup | Ready | Call | Answer) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _HEADER.pack(len(body)) + body


def read_setup(connection: socket.socket) -> Setup | None:
    """None if the other side has gone."""
    with connection.makefile("rb") as stream, suppress(OSError, struct.error, msgspec.DecodeError):
        (length,) = _HEADER.unpack(stream.read(_HEADER.size))
        return msgspec.msgpack.decode(stream.read(length), type=Setup)
    return None


async def receive(reader: asyncio.StreamReader, shape: type[T]) -> T:
    """Raises asyncio.IncompleteReadError once the other side has gone."""
    (length,) = _HEADER.unpack(await reader.readexactly(_HEADER.size))
    return msgspec.msgpack.decode(await reader.readexactly(length), type=shape)
