"""A JSON Lines file, read by row number without holding its rows in memory."""

import codecs
import hashlib
import json
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rolloutd.errors import SetupError


class JsonLines:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._offsets, self._lines = array("q"), array("q")
        try:
            self._stamp = self._file_stamp()
            with path.open("rb") as file:
                offset = 0
                # Bytes split only at "\n", so a U+2028 inside a string does not end its row.
                for number, line in enumerate(file, start=1):
                    if line.removeprefix(codecs.BOM_UTF8).strip():
                        self._offsets.append(offset)
                        self._lines.append(number)
                    offset += len(line)
                file.seek(0)
                self.checksum = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise SetupError(f"cannot read the dataset {path}: {error.strerror}") from None
        if not self._offsets:
            raise SetupError(f"the dataset {path} has no rows")

    def __len__(self) -> int:
        return len(self._offsets)

    def where(self, row: int) -> str:
        return f"{self.path}, line {self._lines[row]}"

    def read(self, rows: Iterable[int]) -> Iterator[dict[str, Any]]:
        try:
            if self._file_stamp() != self._stamp:
                raise SetupError(f"the dataset {self.path} changed while the buffer was running")
            with self.path.open("rb") as file:
                for row in rows:
                    file.seek(self._offsets[row])
                    yield self._parse(row, file.readline())
        except OSError as error:
            raise SetupError(f"cannot read the dataset {self.path}: {error.strerror}") from None

    def _file_stamp(self) -> tuple[int, int]:
        stat = self.path.stat()
        return stat.st_size, stat.st_mtime_ns

    def _parse(self, row: int, line: bytes) -> dict[str, Any]:
        try:
            value = json.loads(line.decode("utf-8-sig"))
        except UnicodeDecodeError:
            problem = "not UTF-8 text; a dataset must be JSON Lines in UTF-8"
        except json.JSONDecodeError as error:
            problem = (
                f"not JSON ({error.msg}, column {error.colno}); each line must hold one object"
            )
        else:
            if isinstance(value, dict):
                return value
            problem = "each line must hold one JSON object"
        raise SetupError(f"{self.where(row)}: {problem}")
