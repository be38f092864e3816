"""The messages between the service and a plugin process: msgpack, each after its length."""

import struct
from typing import Any, Literal

import msgspec

Kind = Literal["judge", "filter"]

HEADER = struct.Struct("<Q")


class Spec(msgspec.Struct):
    kind: Kind
    task_name: str
    name: str
    options: dict[str, Any]


class Setup(msgspec.Struct):
    """The first message. Its answer is an empty Outcome, or an error."""

    folder: str
    specs: list[Spec]
    timeout_s: float


class Call(msgspec.Struct):
    kind: Kind
    task_name: str
    group: bytes  # A rolloutd.v1.Group.


class Outcome(msgspec.Struct):
    error: str = ""
    reward: float = 0.0
    parts: dict[str, float] = {}
    keep: bool = False


def frame(message: Setup | Call | Outcome) -> bytes:
    body = msgspec.msgpack.encode(message)
    return HEADER.pack(len(body)) + body
