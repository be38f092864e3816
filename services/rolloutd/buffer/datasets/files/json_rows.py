"""JSON Lines, and a JSON array of objects."""

import codecs
import json
from typing import IO, Any

import msgspec
import numpy as np

from rolloutd.buffer.datasets.files.base import Columns
from rolloutd.buffer.datasets.files.text import Lines, decode

_ONE_OBJECT = "each line must hold one JSON object, unless the whole file is one array"


class JsonLines:
    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self._rows = np.flatnonzero([bool(line.strip(" \t\r\n\x1a")) for line in lines])

    def __len__(self) -> int:
        return len(self._rows)

    def where(self, row: int) -> str:
        return f"line {self._rows[row] + 1}"

    def read(self, row: int) -> Columns:
        line = self._rows[row]
        try:
            value = json.loads(self._lines.read(line, line + 1))
        except json.JSONDecodeError as error:
            raise ValueError(
                f"not JSON ({error.msg}, column {error.colno}); {_ONE_OBJECT}"
            ) from None
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        if not isinstance(value, dict):
            raise ValueError(_ONE_OBJECT)
        return value


class JsonArray(JsonLines):
    """The array's items are copied to `spool`, one on each line."""

    def __init__(self, data: bytes, spool: IO[bytes]) -> None:
        for item in _items(data.removeprefix(codecs.BOM_UTF8)):
            spool.write(bytes(item).replace(b"\n", b" ") + b"\n")
        spool.flush()
        super().__init__(Lines(spool))

    def where(self, row: int) -> str:
        return f"item {row + 1}"


def _items(data: bytes) -> list[Any]:
    """msgspec finds the items without building them, which takes far less time and memory."""
    try:
        return msgspec.json.decode(data, type=list[msgspec.Raw])
    except msgspec.DecodeError:  # Python's own parser takes NaN, and names the line of an error.
        try:
            return [json.dumps(item).encode() for item in json.loads(decode(data))]
        except json.JSONDecodeError as error:
            raise ValueError(
                f"line {error.lineno}: not JSON ({error.msg}, column {error.colno})"
            ) from None
