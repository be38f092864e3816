"""A rollout's journal, from which its agent is replayed after an interruption.

It is a stored format. Each entry is a JSON object, and one of its keys tells its kind. Every
`start` and `end` is a place in a sequence's response.
"""

import json
from collections.abc import Iterable
from typing import Any

from msgspec import Struct, convert, to_builtins


class OwnTurn(Struct, rename={"end": "turn"}):
    """The agent's `generate` has ended."""

    end: int
    finish: str


class OwnReply(Struct, rename={"end": "reply"}):
    end: int


class Asked(Struct, rename={"number": "asked"}):
    """A turn has begun at the endpoint."""

    number: int
    digest: str  # Of the request.
    after: int | None  # The number of the turn from whose ids it goes on.
    sequence: int
    start: int


class Answered(Struct, rename={"number": "answered"}):
    number: int
    end: int
    finish: str


class FrozenTurn(Struct, rename={"digest": "frozen"}):
    """A frozen role has answered at the endpoint."""

    digest: str  # Of the request.
    answer: dict[str, Any]  # The fields of an `endpoint.exchange.Reply`.


Call = dict[str, Any]  # It has the key "call". See `agents.calls`.
Own = OwnTurn | OwnReply
Entry = Own | Asked | Answered | FrozenTurn | Call

_KINDS = {
    "turn": OwnTurn,
    "reply": OwnReply,
    "asked": Asked,
    "answered": Answered,
    "frozen": FrozenTurn,
    "call": dict,
}


def read(lines: Iterable[str]) -> list[Entry]:
    entries = map(json.loads, lines)  # A call's result may hold a NaN, which msgspec would refuse.
    return [convert(one, kind) for one in entries for key, kind in _KINDS.items() if key in one]


def line(entry: Entry) -> str:
    return json.dumps(to_builtins(entry))
