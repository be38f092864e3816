"""Gives a call's arguments the types of its tool's JSON schema.

`tokenizer.parse_response` can do this too, but it follows no `$ref` and reads no `enum`.

A `None` for a parameter that cannot be `None` leaves the parameter at its default.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from rolloutd.chat.literals import read_literal
from rolloutd.chat.schemas import TYPES, Schema, alternatives, kinds_of, listed_values

_NOTHING = ("", "null", "None")


class Untyped(str):
    """An argument from a format that writes the number 7 and the text "7" alike."""


def parameters_by_tool(tools: Iterable[Schema]) -> dict[str, Schema]:
    functions = (tool.get("function", tool) for tool in tools)
    return {f["name"]: f.get("parameters") or {} for f in functions if "name" in f}


def typed(arguments: Mapping[str, Any], parameters: Schema) -> dict[str, Any]:
    """A value that cannot take its type stays as it is, for `misfit` to name."""
    result = {}
    for name, value in arguments.items():
        kinds = kinds_of(schemas := alternatives(parameters, name))
        converted = _converted(_as_listed(value, schemas), kinds)
        has_default = name not in parameters.get("required", ())
        if not (converted is None and kinds and "null" not in kinds and has_default):
            result[name] = converted
    return result


def misfit(arguments: Mapping[str, Any], parameters: Schema) -> str:
    """Describes the first argument that is text or null, though its parameter takes neither."""
    for name, value in arguments.items():
        kinds = kinds_of(alternatives(parameters, name))
        if kinds and isinstance(value, str | None) and not _fits(value, kinds):
            return f"{name} must be of type {' or '.join(kinds)}, not {json.dumps(value):.100}"
    return ""


def _as_listed(value: Any, schemas: list[Schema]) -> Any:
    """Where an `enum` mixes text with other values, only its values tell 7 from "7"."""
    listed = [one for schema in schemas for one in listed_values(schema)]
    if not (listed and isinstance(value, Untyped)) or value in listed:
        return value
    return read if (read := _literal(value)) in listed and not isinstance(read, str) else value


def _converted(value: Any, kinds: list[str]) -> Any:
    if isinstance(value, str):
        is_untyped, value = isinstance(value, Untyped), str(value)
        if "string" in kinds:
            return None if is_untyped and "null" in kinds and value in ("null", "None") else value
        if not kinds:
            return _literal(value) if is_untyped and value.strip() else value
        read = None if value.strip() in _NOTHING else _converted_number(_literal(value), kinds)
        return read if read is None or _fits(read, kinds) else value
    if "string" in kinds and isinstance(value, int | float) and not _fits(value, kinds):
        return json.dumps(value)
    return _converted_number(value, kinds)


def _converted_number(value: Any, kinds: list[str]) -> Any:
    if isinstance(value, int | float) and not _fits(value, kinds):
        if "boolean" in kinds and value in (0, 1):
            return bool(value)
        if "integer" in kinds and isinstance(value, float) and value.is_integer():
            return int(value)
    return value


def _literal(text: str) -> Any:
    try:
        value, end = read_literal(text, 0)
    except ValueError:
        return text
    return text if text[end:].strip() else value


def _fits(value: Any, kinds: list[str]) -> bool:
    return any(type(value) in TYPES[kind] for kind in kinds)
