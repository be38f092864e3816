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
    # The answer to a Setup names tasks by what their judges are like.
    judged_whole: list[str] = []  # The judge needs whole groups.
    judged_remotely: list[str] = []  # The judge only waits for a server.


def frame(message: Setup | Call | Outcome) -> bytes:
    body = msgspec.msgpack.encode(message)
    return HEADER.pack(len(body)) + body
