"""A text file as people save it, seen as lines of UTF-8."""

import gzip
import json
import os
import shutil
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np


class Lines:
    """Lines count from 0. `newline` is as for `open`, so a U+2028 never ends a line."""

    def __init__(self, file: IO[bytes], newline: str = "\n") -> None:
        self._file, self._newline = file, newline
        sizes = map(len, self._lines("latin-1"))  # Latin-1 has one character for each byte.
        self._starts = np.fromiter(chain([0], sizes), np.int64).cumsum()

    def __iter__(self) -> Iterator[str]:
        """For finding the rows. A bad byte passes here, and fails only its row, in `read`."""
        return self._lines("utf-8-sig")

    def read(self, first: int, end: int) -> str:
        start, stop = int(self._starts[first]), int(self._starts[end])
        return decode(os.pread(self._file.fileno(), stop - start, start))

    def _lines(self, encoding: str) -> Iterator[str]:
        with open(
            self._file.fileno(),
            encoding=encoding,
            errors="replace",
            newline=self._newline,
            closefd=False,
        ) as text:
            text.seek(0)
            yield from text


def unpack(path: Path, gzipped: bool, new_spool: Callable[[], IO[bytes]]) -> IO[bytes] | None:
    """Copies the text to a spool, as UTF-8. Gives None if `Lines` can read the file in place."""
    opener = gzip.open if gzipped else open
    with opener(path, "rb") as file:
        encoding = json.detect_encoding(file.read(4))
    is_utf8 = encoding.startswith("utf-8")
    errors = "surrogateescape" if is_utf8 else "strict"  # `decode` names the row of a bad byte.
    with opener(path, "rt", encoding=encoding, errors=errors) as text:
        text.readline()
        # Where "\r" is the only line ending, it becomes "\n". Elsewhere a cell keeps its "\r".
        newline = None if text.newlines == "\r" else ""
    if is_utf8 and not gzipped and newline == "":
        return None
    spool = new_spool()
    with (
        opener(path, "rt", encoding=encoding, errors=errors, newline=newline) as text,
        open(spool.fileno(), "w", encoding="utf-8", errors=errors, closefd=False) as copy,
    ):
        shutil.copyfileobj(text, copy)
    return spool


def decode(data: bytes) -> str:
    try:
        return data.decode().lstrip("\ufeff")  # Files that were joined keep their BOMs.
    except UnicodeDecodeError as error:
        byte = data[error.start]
        raise ValueError(f"not UTF-8 text (byte 0x{byte:02x}); save the file as UTF-8") from None
