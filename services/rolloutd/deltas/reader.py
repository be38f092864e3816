"""A node's side: puts an update together as a Hugging Face folder. This blocks."""

import hashlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rolloutd.core.delta_paths import name_of
from rolloutd.deltas import patches
from rolloutd.deltas.store import PATCH, Damaged, Store

_THREADS = 4  # Each has one file in memory.


class Reader:
    """Builds one update among the copies in `folder`, each of which has its update's name.

    A copy gets its name only once every file has matched the trainer's checksum, and is never
    patched in place. So neither a kill nor a damaged delta can spoil one that a server may load.
    """

    def __init__(self, path: str, folder: Path, stop: threading.Event) -> None:
        self._path, self._folder, self._stop = path, folder, stop
        self._store = Store(path.rpartition("/")[0])
        self._chain, self._files = self._store.manifest(name_of(path))
        # The copy to start from, or empty.
        self.base = next((name for name in self._chain[::-1] if (folder / name).is_dir()), "")

    def build(self) -> None:
        unfinished, copy = self._folder / "unfinished", self._folder / name_of(self._path)

        def write(name: str) -> None:
            (unfinished / name).write_bytes(self._content(name))

        unfinished.mkdir()
        try:
            with ThreadPoolExecutor(_THREADS) as threads:
                list(threads.map(write, self._files))
            shutil.rmtree(copy, ignore_errors=True)  # An earlier service may have left it.
            unfinished.rename(copy)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)

    def _content(self, name: str) -> bytearray:
        whole_at = self._files[name].whole_at
        own = self._folder / self.base / name
        if self.base in self._chain[whole_at:] and own.is_file():
            try:
                return self._patched(
                    name, bytearray(own.read_bytes()), self._chain.index(self.base)
                )
            except Damaged:
                checksum = hashlib.sha256(own.read_bytes()).hexdigest()
                if checksum == self._store.manifest(self.base).files[name].sha256:
                    raise  # The fault is not in the node's copy, so starting anew would not help.
        return self._patched(name, self._read(self._chain[whole_at], name), whole_at)

    def _patched(self, name: str, content: bytearray, at: int) -> bytearray:
        for update in self._chain[at + 1 :]:
            try:
                patches.apply(content, self._read(update, name + PATCH))
            except ValueError as error:
                where = f"{self._store.location}/{update}"
                raise Damaged(where, f"{name}{PATCH} cannot be applied ({error})") from None
        if hashlib.sha256(content).hexdigest() != self._files[name].sha256:
            sign = f"{name} does not have the trainer's checksum"
            if earlier := self._chain[at:-1]:
                sign += f". The damage may lie in what it is built on, from {earlier[0]} on"
            raise Damaged(self._path, sign)
        return content

    def _read(self, update: str, name: str) -> bytearray:
        if self._stop.is_set():
            raise InterruptedError("the service is stopping")
        return self._store.read(update, name)
