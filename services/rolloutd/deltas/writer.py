"""The trainer's side: writes each checkpoint as its difference from the last. This blocks."""

import contextlib
import hashlib
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from rolloutd.core.delta_paths import name_of, new_name
from rolloutd.deltas import patches
from rolloutd.deltas.store import PATCH, Damaged, File, Manifest, Store

MOST_DELTAS = 64
"""Between two whole copies."""

_THREADS = 4


class Writer:
    """Keeps the last checkpoint in memory, so a new writer begins with a whole copy.

    It also writes one once the deltas add up to the size of one. So a node that joins late fetches
    little more than twice the model.
    """

    def __init__(self, location: str) -> None:
        self.store = Store(location)
        self._last = Manifest([], {})
        self._contents: dict[str, bytes] = {}
        self._delta_bytes = 0  # Since the last whole copy.

    def write(
        self, model_step: int, files: Iterable[tuple[str, bytes]], *, whole: bool = False
    ) -> tuple[str, int]:
        """Gives the update's path, and how many bytes it has."""
        last, self._last = self._last, Manifest([], {})  # A failure leaves nothing to build on.
        if whole or not self._may_extend(last.chain):
            last, self._contents, self._delta_bytes = Manifest([], {}), {}, 0
        chain = [*last.chain, update := new_name(model_step)]
        before, self._contents = self._contents, {}

        def put(name: str, old: bytes | None, new: bytes) -> tuple[File, int]:
            checksum = hashlib.sha256(new).hexdigest()
            if old is None or len(old) != len(new):
                self.store.write(update, name, new)
                return File(checksum, len(chain) - 1), len(new)
            self.store.write(update, name + PATCH, patch := patches.make(old, new))
            return File(checksum, last.files[name].whole_at), len(patch)

        puts: dict[str, Future[tuple[File, int]]] = {}
        with ThreadPoolExecutor(_THREADS) as threads:
            for name, content in files:
                self._contents[name] = content
                puts[name] = threads.submit(put, name, before.pop(name, None), content)
                if len(puts) > _THREADS:  # Each file that waits is in memory twice.
                    list(puts.values())[-_THREADS - 1].result()
        manifest = Manifest(chain, {name: done.result()[0] for name, done in puts.items()})
        size = sum(done.result()[1] for done in puts.values()) + self.store.write_manifest(manifest)
        self._last = manifest
        self._delta_bytes += size if last.chain else 0
        return f"{self.store.location}/{update}", size

    def prune(self, needed_paths: Iterable[str]) -> None:
        """Deletes each update that neither these nor the next delta are built from."""
        spare = self.store.updates() - set(self._last.chain)
        for update in spare.intersection(map(name_of, needed_paths)):
            with contextlib.suppress(Damaged):  # Nothing can be built from it.
                spare -= set(self.store.manifest(update).chain)
        for update in spare:
            self.store.delete(update)

    def _may_extend(self, chain: list[str]) -> bool:
        is_small = self._delta_bytes < sum(map(len, self._contents.values()))
        return is_small and 0 < len(chain) <= MOST_DELTAS and set(chain) <= self.store.updates()
