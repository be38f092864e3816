"""One run's delta updates, in a folder or in S3. This blocks, and raises OSError.

Each update is a folder, which is written once and has an entry for each file of the checkpoint:

    NAME/FILE            the file itself, or
    NAME/FILE.patch      its difference from the update before
    NAME/manifest.json   a `Manifest`

So a whole copy is a Hugging Face folder. Nobody learns an update's name until it is complete.
"""

import json
import re
from pathlib import Path
from typing import NamedTuple

from pyarrow import fs

from rolloutd.core.delta_paths import DAMAGED, NAME
from rolloutd.system.disk import sync
from rolloutd.system.object_store import open_location

PATCH = ".patch"

_MANIFEST = "manifest.json"
_FILE_NAME = re.compile(r"\w[\w.-]*")


class Damaged(OSError):
    """The store answers, but does not have what the trainer wrote."""

    def __init__(self, path: str, sign: str) -> None:
        super().__init__(f"{path} {DAMAGED}: {sign}")


class File(NamedTuple):
    sha256: str  # Of the file, once it has been put together.
    whole_at: int  # The last update of the chain that has the file itself. Later ones have patches.


class Manifest(NamedTuple):
    chain: list[str]  # The updates from the last whole copy to this one.
    files: dict[str, File]


class Store:
    def __init__(self, location: str) -> None:
        self.location = location
        self._filesystem, self._root = open_location(location)

    def updates(self) -> set[str]:
        """Finished or not. Anything else that lies here is not ours."""
        found = self._filesystem.get_file_info(fs.FileSelector(self._root, allow_not_found=True))
        return {one.base_name for one in found if NAME.fullmatch(one.base_name)}

    def read(self, update: str, name: str) -> bytearray:
        try:
            with self._filesystem.open_input_file(f"{self._root}/{update}/{name}") as file:
                content = bytearray(file.size())
                file.readinto(content)
        except FileNotFoundError:
            raise Damaged(f"{self.location}/{update}", f"there is no {name}") from None
        return content

    def write(self, update: str, name: str, content: bytes) -> None:
        path = Path(self._root, update, name)
        if is_local := isinstance(self._filesystem, fs.LocalFileSystem):
            path.parent.mkdir(parents=True, exist_ok=True)
        with self._filesystem.open_output_stream(str(path), compression=None) as stream:
            stream.write(content)
        for written in (path, *path.parents[:2]) if is_local else ():  # A checkpoint may name it.
            sync(written)

    def manifest(self, update: str) -> Manifest:
        content = self.read(update, _MANIFEST)
        try:
            chain, files = json.loads(content)
            found = Manifest(chain, {name: File(*file) for name, file in files.items()})
            if chain[-1] == update and all(map(NAME.fullmatch, chain)):
                is_in_chain = all(
                    file.whole_at in range(len(chain)) for file in found.files.values()
                )
                if is_in_chain and all(map(_FILE_NAME.fullmatch, files)):
                    return found
        except (ValueError, TypeError, LookupError, AttributeError):
            pass
        raise Damaged(f"{self.location}/{update}", f"its {_MANIFEST} is not valid")

    def write_manifest(self, manifest: Manifest) -> int:
        """Gives its size."""
        self.write(manifest.chain[-1], _MANIFEST, content := json.dumps(manifest).encode())
        return len(content)

    def delete(self, update: str) -> None:
        self._filesystem.delete_dir(f"{self._root}/{update}")
