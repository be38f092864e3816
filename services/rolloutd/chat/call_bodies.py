"""The ways in which a call's name and arguments are written, between its markers.

Each reader starts where the opening marker ends, and gives the calls and the place where they end.
It raises ValueError if the text is not of its kind.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rolloutd.chat.arguments import Untyped
from rolloutd.chat.literals import read_json, read_literal, skip_space

_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_NEXT_OBJECT = re.compile(r"\s*;?\s*(?=\{)")
_FUNCTION = re.compile(r"[\s,]*([\w.-]+)(?=\()")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any] | str | None  # The text, if it is unreadable. None if left out.
    call_id: str = ""  # Some models choose their own.


Body = Callable[[re.Match[str]], tuple[list[Call], int]]


def named(opening: re.Match[str], arguments: dict[str, Any] | str | None) -> Call:
    """The call whose name and id are groups of its opening marker."""
    groups = opening.groupdict("")
    return Call(groups.get("name", "").strip(), arguments, groups.get("id", ""))


def json_arguments(opening: re.Match[str]) -> tuple[list[Call], int]:
    """`{"x": 1}`, or nothing."""
    if not _NEXT_OBJECT.match(opening.string, opening.end()):
        return [named(opening, None)], opening.end()
    arguments, end = read_json(opening.string, opening.end())
    return [named(opening, arguments)], end


def literal_arguments(opening: re.Match[str]) -> tuple[list[Call], int]:
    """`{x:1}`"""
    arguments, end = read_literal(opening.string, opening.end())
    return [named(opening, _mapping(arguments))], end


def json_calls(opening: re.Match[str]) -> tuple[list[Call], int]:
    """`{"name": "f", "arguments": {"x": 1}}`. Several are in a list, or joined by semicolons."""
    value, end = read_json(text := opening.string, opening.end())
    items = value if isinstance(value, list) and value else [value]
    while following := _NEXT_OBJECT.match(text, end):
        value, end = read_json(text, following.end())
        items.append(value)
    return [call_from(item) for item in items], end


def call_from(item: Any) -> Call:
    if not (isinstance(item, dict) and isinstance(item.get("name"), str)):
        raise ValueError("it has no name")
    arguments = next((item[key] for key in _ARGUMENT_KEYS if key in item), None)
    if arguments is None and item.keys() - {"name", "id", "type", *_ARGUMENT_KEYS}:
        raise ValueError("its arguments are under an unknown key")
    if isinstance(arguments, str):
        arguments = read_json(arguments, 0)[0]
    own_id = item["id"] if isinstance(item.get("id"), str) else ""
    return Call(item["name"].strip(), None if arguments is None else _mapping(arguments), own_id)


def python_calls(opening: re.Match[str]) -> tuple[list[Call], int]:
    """`f(x=1)`, any number of times."""
    text, end, calls = opening.string, opening.end(), []
    while function := _FUNCTION.match(text, end):
        arguments, end = read_literal(text, function.end())
        calls.append(Call(function[1], arguments))
    if not calls:
        raise ValueError("it has no name")
    return calls, end


def tagged_arguments(pattern: str) -> Body:
    """A pair of tags for each argument. A group `is_text` says whether `value` is text or JSON."""
    argument = re.compile(pattern, re.DOTALL)

    def read(opening: re.Match[str]) -> tuple[list[Call], int]:
        text, end = opening.string, opening.end()
        arguments: dict[str, Any] = {}
        while found := argument.match(text, skip_space(text, end)):
            is_text = found.groupdict().get("is_text") == "true"
            arguments[found["key"].strip()] = (str if is_text else Untyped)(found["value"])
            end = found.end()
        return ([named(opening, arguments)], end) if arguments else json_arguments(opening)

    return read


def _mapping(arguments: Any) -> dict[str, Any]:
    if not isinstance(arguments, dict):
        raise ValueError("its arguments have no names")
    return arguments
