"""Looks up a row's columns, however their names are spelled."""

import functools
import json
import math
from collections.abc import Iterable
from typing import Any

from rolloutd.buffer.datasets.files.arrow_rows import ArrowRow
from rolloutd.buffer.datasets.files.base import Columns


def find(columns: Columns, keys: Iterable[str]) -> tuple[str | None, Any]:
    """The first key with a value, as the row spells it. NaN is how pandas writes an empty cell."""
    for key in keys:
        own = spelling(columns, key)
        if not own and "." not in key:
            continue
        value: Any = columns
        for part in [own] if own else key.split("."):
            value = value.get(spelling(value, part)) if isinstance(value, dict) else None
        if value is not None and not (isinstance(value, float) and math.isnan(value)):
            return own or key, value
    return None, None


def find_text(columns: Columns, keys: Iterable[str]) -> str:
    """Empty unless the first key with a value holds text that is not blank."""
    _, value = find(columns, keys)
    return value if isinstance(value, str) and value.strip() else ""


def find_unpacked(columns: Columns, key: str) -> Any:
    """The value of a key that `find` gave, as it was before it was put in a table."""
    if isinstance(columns, ArrowRow):
        name = spelling(columns, key) or spelling(columns, key.partition(".")[0]) or key
        columns = {name: columns.unpacked(name)}
    return find(columns, (key,))[1]


def find_decoded(columns: Columns, keys: Iterable[str]) -> tuple[str | None, Any]:
    """As `find`, but it decodes a table's column of the type JSON."""
    key, value = find(columns, keys)
    return key, find_unpacked(columns, key) if key and isinstance(value, str) else value


def as_text(value: Any) -> str:
    """A cell as a prompt shows it."""
    if isinstance(value, list) and all(isinstance(one, str) for one in value):
        return "\n".join(value)
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def spelling(columns: Columns, key: str) -> str | None:
    if key in columns:
        return key
    lower = key.lower()
    return next((name for name in columns if plain(name) == lower), None)


@functools.lru_cache(maxsize=1024)
def plain(name: str) -> str:
    return str(name).strip().lower().replace(" ", "_")
