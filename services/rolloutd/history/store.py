"""A history's files, in a folder or in S3. This blocks, and raises OSError."""

import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
from pyarrow import fs

from rolloutd.history.layout import ROLLOUTS, SUFFIXES, Note
from rolloutd.system.disk import sync
from rolloutd.system.object_store import open_location

_decode_notes = msgspec.json.Decoder(Note).decode_lines


class File(NamedTuple):
    number: int
    path: str  # As `Store.filesystem` takes it: absolute, or BUCKET/KEY.
    size: int
    modified_ns: int


class Store:
    """`location` is the folder that holds `rollouts`, as a path or as `s3://BUCKET/PREFIX`."""

    def __init__(self, location: str | Path, fence: Callable[[], None] = lambda: None) -> None:
        """`fence` is called just before a file appears, and raises if it may not."""
        self.location, self._fence = str(location), fence
        self.is_local = not self.location.startswith("s3://")
        self.filesystem, self.root = open_location(self.location)

    def __reduce__(self) -> tuple[type["Store"], tuple[str]]:
        """Another process gets it without the fence, and only to read."""
        return Store, (self.location,)

    def path(self, kind: str, number: int) -> str:
        return f"{self.root}/{kind}/{number:08}{SUFFIXES[kind]}"

    def files(self, kind: str = ROLLOUTS) -> list[File]:
        """Oldest first. A history that does not exist yet has none."""
        name = re.compile(f"([0-9]{{8}}){re.escape(SUFFIXES[kind])}")
        found = self.filesystem.get_file_info(
            fs.FileSelector(f"{self.root}/{kind}", allow_not_found=True)
        )
        return sorted(
            File(int(match[1]), one.path, one.size, one.mtime_ns or 0)
            for one in found
            if one.is_file and (match := name.fullmatch(one.base_name))
        )

    def read(self, file: File) -> bytes:
        with self.filesystem.open_input_stream(file.path) as stream:
            return bytes(stream.read())

    def notes_in(self, file: File) -> list[Note]:
        try:
            return _decode_notes(self.read(file))
        except msgspec.DecodeError as error:
            raise OSError(f"{file.path} is damaged: {error}") from None

    def put(self, path: str, content: bytes) -> None:
        """The file appears, or is replaced, whole or not at all."""
        if not self.is_local:
            self._fence()
            with self.filesystem.open_output_stream(path) as stream:
                stream.write(content)
            return
        (folder := Path(path).parent).mkdir(parents=True, exist_ok=True)
        unfinished = folder / f".{secrets.token_hex(8)}.unfinished"
        try:
            unfinished.write_bytes(content)
            sync(unfinished)
            self._fence()
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
        sync(folder)

    def remove_unfinished(self) -> None:
        """An earlier writer that has stalled just past its fence then has nothing to rename."""
        for kind in SUFFIXES if self.is_local else ():
            for path in Path(self.root, kind).glob(".*.unfinished"):
                path.unlink(missing_ok=True)
