"""The messages between the service and a plugin process: msgpack, each after its length."""

import struct
from typing import Any, Literal

import msgspec

from rolloutd.plugins.judges.base import Columns, Score

Kind = Literal["judge", "filter"]

HEADER = struct.Struct("<Q")


class Spec(msgspec.Struct):
    kind: Kind
    task_name: str
    plugin: dict[str, Any]  # As in the config.
    columns: Columns = Columns()


class Setup(msgspec.Struct):
    """The first message."""

    folder: str
    specs: list[Spec]
    timeout_s: float


class Call(msgspec.Struct):
    kind: Kind
    task_name: str
    group: bytes  # A rolloutd.v1.Group.
    sampled_texts: dict[int, str] = {}  # The model's own turns, by id of a rollout with replies.


class Outcome(msgspec.Struct):
    error: str = ""
    scores: list[Score] = []
    keep: bool = False
    judged_whole: list[str] = []  # In answer to a Setup: the tasks whose judge needs whole groups.


def frame(message: Setup | Call | Outcome) -> bytes:
    body = msgspec.msgpack.encode(message)
    return HEADER.pack(len(body)) + body
