"""Takes a broadcast of an adapter in a server's place, as servers load adapters only from files."""

import asyncio
import fcntl
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from rolloutd.errors import brief
from rolloutd.inference.engines.base import EngineError, Refused
from rolloutd.model import adapters
from rolloutd.v1.buffer_pb2 import Broadcast, Bucket

if TYPE_CHECKING:
    from rolloutd.system.process_group import ProcessGroup

_PREFIX = "received-"


def check_buckets(buckets: Sequence[Bucket]) -> None:
    """The broadcast's tensors must be the bytes of an adapter's two files."""
    sent = sorted((spec.name, spec.dtype) for bucket in buckets for spec in bucket.tensors)
    if sent != [(adapters.CONFIG_FILE, "uint8"), (adapters.WEIGHTS_FILE, "uint8")]:
        raise Refused("inference.lora is set, so an update is a peft model or an adapter's folder")


class AdapterInbox:
    """One worker's received adapters. Its server can load them again after a restart.

    The inbox holds a lock on each copy, so a copy without one is of a service that was killed.
    """

    def __init__(self, root: Path) -> None:
        self._locks: dict[str, BinaryIO] = {}  # By version: its copy's config file.
        self._root = root
        self._group: ProcessGroup | None = None

    async def receive(self, broadcast: Broadcast, rank: int, version: str) -> None:
        # A thread of its own, as all of this service's workers must be in the broadcast at once.
        thread = ThreadPoolExecutor(1, "adapter")
        try:
            files = await asyncio.wrap_future(thread.submit(self._receive, broadcast, rank))
            self._locks[version] = await asyncio.to_thread(self._write, files)
        except Exception as error:  # torch raises many unrelated types.
            raise EngineError(f"cannot receive the adapter: {brief(error)}") from error
        finally:
            thread.shutdown(wait=False)

    def keep_only(self, *versions: str) -> None:
        for version in self._locks.keys() - versions:
            folder = self.folder_of(version)
            self._locks.pop(version).close()
            shutil.rmtree(folder, ignore_errors=True)

    def folder_of(self, version: str) -> str:
        """Empty if this version was not received."""
        return str(Path(self._locks[version].name).parent) if version in self._locks else ""

    def _receive(self, broadcast: Broadcast, rank: int) -> dict[str, memoryview]:
        from rolloutd.system.process_group import ProcessGroup

        check_buckets(broadcast.buckets)
        group = self._group = ProcessGroup.stay_or_join(self._group, broadcast, rank)
        specs = [(s.name, s.dtype, s.shape) for bucket in broadcast.buckets for s in bucket.tensors]
        return {name: data.numpy().data for name, data in group.receive(specs, "cpu").items()}

    def _write(self, files: dict[str, memoryview]) -> BinaryIO:
        self._root.mkdir(parents=True, exist_ok=True)
        self._remove_abandoned()
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=self._root)).absolute()
        shutil.copymode(self._root, folder)  # An attached server may run as another user.
        lock = (folder / adapters.CONFIG_FILE).open("wb")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            lock.write(files[adapters.CONFIG_FILE])
            lock.flush()
            (folder / adapters.WEIGHTS_FILE).write_bytes(files[adapters.WEIGHTS_FILE])
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)
            lock.close()
            raise
        return lock

    def _remove_abandoned(self) -> None:
        for config in self._root.glob(f"{_PREFIX}*/{adapters.CONFIG_FILE}"):
            # It may be locked, another user's, or just removed by another worker.
            with suppress(OSError), config.open("r+b") as file:
                if file.read(1):  # An empty one is about to be locked.
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(config.parent)
