"""This node's copies of delta updates, which all its workers load from."""

import asyncio
import itertools
import shutil
import socket
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock, Timeout

from rolloutd.core.delta_paths import name_of
from rolloutd.deltas.reader import Reader
from rolloutd.deltas.store import Damaged
from rolloutd.errors import brief
from rolloutd.inference.engines.base import Refused


class Copies:
    """Fetches one update at a time, and each once, however many workers ask for it.

    Services may share `root`, so each locks a folder in it. A service that restarts finds the
    copies that it left there, checks them, and fetches only the deltas that it has missed.
    """

    def __init__(self, root: Path, timeout_s: float, in_use: Callable[[], Iterable[str]]) -> None:
        """`in_use` gives the paths that workers hold or load. It is called from a thread."""
        self._root, self._timeout_s, self._in_use = root.absolute(), timeout_s, in_use
        self._lock: FileLock | None = None
        self._fetches: dict[str, Future[Path]] = {}  # By path.
        self._newest = ""  # The name of the last copy made, which may be about to be ordered.
        self._thread, self._stop = ThreadPoolExecutor(1, "deltas"), threading.Event()

    async def fetch(self, path: str) -> str:
        """Gives a folder with exactly the trainer's bytes, or raises `Refused`."""
        self._fetches = {own: f for own, f in self._fetches.items() if _is_of_use(f)}
        if path not in self._fetches:
            self._fetches[path] = self._thread.submit(self._build, path)
        fetch = asyncio.wrap_future(self._fetches[path])
        fetch.add_done_callback(lambda own: own.cancelled() or own.exception())  # If nobody waits.
        if not (await asyncio.wait([fetch], timeout=self._timeout_s))[0]:  # The fetch goes on.
            raise Refused(
                f"it is still fetching {path} after {self._timeout_s:g} s "
                "(inference.load_timeout_s)"
            )
        try:
            return str(fetch.result())
        except Damaged as error:
            raise Refused(str(error)) from None
        except (OSError, ValueError) as error:  # Arrow calls a malformed URL a ValueError.
            raise Refused(f"{socket.gethostname()} cannot fetch {path}: {brief(error)}") from None

    def close(self) -> None:
        self._stop.set()
        self._thread.submit(self._unlock)  # Only once nothing more is written.
        self._thread.shutdown(wait=False)

    def _build(self, path: str) -> Path:
        folder = self._own_folder()
        reader = Reader(path, folder, self._stop)
        needed = {reader.base, self._newest, *map(name_of, self._in_use())}
        for copy in folder.glob("*/"):
            if copy.name not in needed:
                shutil.rmtree(copy)
        reader.build()
        self._newest = name_of(path)
        return folder / self._newest

    def _unlock(self) -> None:
        if self._lock:
            self._lock.release()

    def _own_folder(self) -> Path:
        numbers = itertools.count()
        while not self._lock:
            (folder := self._root / str(next(numbers))).mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder / "lock", blocking=False)
            try:
                lock.acquire()
            except Timeout:
                continue
            self._lock = lock
        (folder := Path(self._lock.lock_file).parent).mkdir(parents=True, exist_ok=True)
        return folder


def _is_of_use(fetch: Future[Path]) -> bool:
    return not fetch.done() or (not fetch.exception() and fetch.result().is_dir())
