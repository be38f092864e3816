"""A program's values, as JSON that can make the tester build only plain data.

Any other object stays in the program's process, and goes as a number that names it.
"""

from collections import deque
from collections.abc import Callable
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any

_COLLECTIONS = (list, tuple, set, frozenset, deque, bytes, bytearray)
# The arguments that make an equal value.
_ARGUMENTS: dict[type, Callable[[Any], list[Any]]] = {
    complex: lambda value: [value.real, value.imag],
    range: lambda value: [value.start, value.stop, value.step],
    Decimal: lambda value: [str(value)],
    Fraction: lambda value: [str(value)],
    timedelta: lambda value: [value.days, value.seconds, value.microseconds],
    datetime: lambda value: [*value.timetuple()[:6], value.microsecond],
    date: lambda value: [*value.timetuple()[:3]],
}
_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (dict, *_COLLECTIONS, *_ARGUMENTS)}


def encode(value: Any, keep: Callable[[Any], int]) -> Any:
    """A subclass, such as Counter, goes as its base. numpy's values go as Python's."""
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {"dict": [[[encode(part, keep) for part in item] for item in value.items()]]}
    for kind in _COLLECTIONS:
        if isinstance(value, kind):
            items = [encode(item, keep) for item in value]
            return items if kind is list else {kind.__name__: [items]}
    if arguments := _ARGUMENTS.get(type(value)):
        return {type(value).__name__: arguments(value)}
    return {"kept": keep(value)}


def decode(wire: Any, kept: Callable[[int], Any]) -> Any:
    if isinstance(wire, list):
        return [decode(item, kept) for item in wire]
    if not isinstance(wire, dict):
        return wire
    ((kind, content),) = wire.items()
    return kept(int(content)) if kind == "kept" else _KINDS[kind](*decode(content, kept))
