"""A text file as people save it, seen as lines of UTF-8."""

import codecs
import gzip
import io
import os
import tempfile
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

_CHUNK_BYTES = 1 << 24
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Lines:
    """They count from 0, and end only at "\\n": a U+2028 in a string does not end its row."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        file.seek(0)
        offset = len(codecs.BOM_UTF8) if file.read(3) == codecs.BOM_UTF8 else 0
        file.seek(offset)
        starts, first_bytes, after_newline = [], [], True
        while chunk := file.read(_CHUNK_BYTES):
            data = np.frombuffer(chunk, np.uint8)
            found = np.flatnonzero(np.concatenate([[after_newline], data[:-1] == ord("\n")]))
            starts.append(found + offset)
            first_bytes.append(data[found])
            offset, after_newline = offset + len(chunk), chunk.endswith(b"\n")
        self._starts = np.concatenate([*starts, [offset]])
        self._first_bytes = np.concatenate([*first_bytes, np.empty(0, np.uint8)])

    def __len__(self) -> int:
        return len(self._first_bytes)

    def read(self, first: int, end: int) -> bytes:
        start, stop = int(self._starts[first]), int(self._starts[end])
        return os.pread(self.file.fileno(), stop - start, start)

    def rewind(self, line: int = 0) -> IO[bytes]:
        self.file.seek(self._starts[line])
        return self.file

    def not_blank(self) -> NDArray[np.int64]:
        keep = self._first_bytes > ord(" ")
        for line in np.flatnonzero(~keep).tolist():
            keep[line] = bool(self.read(line, line + 1).strip(b" \t\r\n\x1a"))
        return np.flatnonzero(keep)


def open_as_utf8(path: Path) -> IO[bytes]:
    """The file itself if it is plain UTF-8, and otherwise a temporary copy that is."""
    with path.open("rb") as raw:
        compressed = raw.read(2) == b"\x1f\x8b"
    with gzip.open(path) if compressed else path.open("rb") as file:
        head = file.read(1 << 16)
        encoding, only_returns = _encoding(head), b"\r" in head and b"\n" not in head
        if encoding == "utf-8" and not compressed and not only_returns:
            return path.open("rb")
        file.seek(0)
        # Bytes that are no UTF-8 pass through, so that their line can be named later.
        errors = "surrogateescape" if encoding == "utf-8" else "strict"
        text = io.TextIOWrapper(file, encoding, errors, newline=None if only_returns else "")
        copy = tempfile.TemporaryFile()  # noqa: SIM115 - the caller keeps it
        try:
            while chunk := text.read(_CHUNK_BYTES):
                copy.write(chunk.encode(errors=errors))
            copy.flush()
        except BaseException:
            copy.close()
            raise
        return copy


def decode(data: bytes) -> str:
    try:
        return data.decode().removeprefix("\ufeff")  # Files that were joined keep their BOMs.
    except UnicodeDecodeError as error:
        byte = data[error.start]
        raise ValueError(f"not UTF-8 text (byte 0x{byte:02x}); save the file as UTF-8") from None


def _encoding(head: bytes) -> str:
    if marked := next((name for bom, name in _BOMS.items() if head.startswith(bom)), None):
        return marked
    if head[1:2] == head[3:4] == b"\0":
        return "utf-16-le"
    return "utf-16-be" if head[0:1] == head[2:3] == b"\0" else "utf-8"
