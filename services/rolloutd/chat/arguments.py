"""Gives a call's arguments the types of its tool's JSON schema."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from rolloutd.chat.literals import read_literal

_NOTHING = ("", "null", "None")
_TYPES: dict[str, tuple[type, ...]] = {
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
    "string": (str,),
}

Schema = Mapping[str, Any]


class Untyped(str):
    """An argument from a format that writes the number 7 and the text "7" alike."""


def parameters_by_tool(tools: Iterable[Schema]) -> dict[str, Schema]:
    functions = (tool.get("function", tool) for tool in tools)
    return {f["name"]: f.get("parameters") or {} for f in functions if "name" in f}


def typed(arguments: Mapping[str, Any], parameters: Schema) -> dict[str, Any]:
    """A value that cannot take its type stays as it is, for `misfit` to name."""
    result = {}
    for name, value in arguments.items():
        kinds = _kinds(parameters, name)
        converted = _converted(value, kinds)
        has_default = name not in parameters.get("required", ())
        if not (converted is None and kinds and "null" not in kinds and has_default):
            result[name] = converted
    return result


def misfit(arguments: Mapping[str, Any], parameters: Schema) -> str:
    """Describes the first argument that is text or null, though its parameter takes neither."""
    for name, value in arguments.items():
        kinds = _kinds(parameters, name)
        if kinds and isinstance(value, str | None) and not _fits(value, kinds):
            return f"{name} must be of type {' or '.join(kinds)}, not {json.dumps(value):.100}"
    return ""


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
    return any(type(value) in _TYPES[kind] for kind in kinds)


def _kinds(parameters: Schema, name: str) -> list[str]:
    """The JSON types that a parameter takes. Empty if it takes any."""

    def of(schema: Any) -> list[Any]:
        if not isinstance(schema, Mapping):
            return [None]
        choices = schema.get("anyOf") or schema.get("oneOf") or ()
        if not isinstance(choices, list | tuple):  # A client at the endpoint may send any schema.
            return [None]
        declared = [kind for choice in choices for kind in of(choice)] or schema.get("type")
        listed = declared if isinstance(declared, list) else [declared]
        return listed + ["null"] * bool(schema.get("nullable"))

    kinds = of(parameters.get("properties", {}).get(name))
    return kinds if all(isinstance(kind, str) and kind in _TYPES for kind in kinds) else []
