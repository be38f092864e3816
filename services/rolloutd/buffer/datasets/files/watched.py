"""Tells whether a file that is read in place still holds what it did when it was opened."""

import hashlib
import os
from pathlib import Path
from typing import IO

from rolloutd.errors import SetupError

_CHUNK_BYTES = 1 << 20


class WatchedFile:
    """The file is read again only when its size or times change, so a `touch` costs one pass."""

    def __init__(self, path: Path, file: IO[bytes], checksum: bytes) -> None:
        self._path, self._file, self._checksum = path, file, checksum
        self._seen = self._stamp()
        self._size, self._is_same = self._seen[0], True

    def check_unchanged(self) -> None:
        try:
            if (stamp := self._stamp()) != self._seen:
                self._is_same = stamp[0] == self._size and self._read_checksum() == self._checksum
                self._seen = stamp
        except OSError as error:
            raise SetupError(f"cannot read the dataset {self._path}: {error.strerror}") from None
        if not self._is_same:
            raise SetupError(
                f"the dataset {self._path} changed while the buffer was running. Write its old "
                "content back, or reload the config or restart the buffer to read it anew."
            )

    def _stamp(self) -> tuple[int, int, int]:
        stat = os.fstat(self._file.fileno())
        return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns

    def _read_checksum(self) -> bytes:
        checksum = hashlib.sha256()
        # pread, because other threads share the file's position.
        for offset in range(0, self._size, _CHUNK_BYTES):
            checksum.update(os.pread(self._file.fileno(), _CHUNK_BYTES, offset))
        return checksum.digest()
