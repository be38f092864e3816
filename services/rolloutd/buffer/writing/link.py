"""The leader's end of a writing process."""

import asyncio
import contextlib
import logging
import sys
from asyncio.subprocess import PIPE, Process

import msgspec

from rolloutd.buffer.store.store import Store
from rolloutd.buffer.writing.jobs import Connect, Job, Reply
from rolloutd.system.child import start_tethered

log = logging.getLogger(__name__)

_COMMAND = sys.executable, "-P", "-m", "rolloutd.buffer.writing.process"
_REPLY_BYTES = 16 << 20
_EXIT_S = 5


class Link:
    """The process starts with the first job at the latest, and never outlives this one."""

    def __init__(self, store: Store, run: str) -> None:
        self._connect = Connect(store.database.url, run, store.lease.token)
        self._process: Process | None = None

    async def call(self, job: Job, timeout: float) -> Reply:
        """Make one call at a time. One that is cancelled kills the process. Raises OSError."""
        try:
            async with asyncio.timeout(timeout):
                reply = await self._exchange(job)
        except BaseException as error:
            await self.close()
            if isinstance(error, TimeoutError):
                raise OSError(f"a write did not end within {timeout:.0f} s") from None
            raise
        if reply.error:
            raise OSError(reply.error)
        return reply

    async def close(self) -> None:
        process, self._process = self._process, None
        if process and process.stdin:
            process.stdin.transport.abort()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_EXIT_S):
                    await process.wait()
            if process.returncode is None:
                log.warning("the writing process %d is stuck, perhaps on its disk", process.pid)

    async def start(self) -> Process:
        if self._process is None:
            self._process = await start_tethered(
                _COMMAND, grace_s=1, share_input=True, stdout=PIPE, limit=_REPLY_BYTES
            )
            _send(self._process, self._connect)
        return self._process

    async def _exchange(self, job: Job) -> Reply:
        _send(process := await self.start(), job)
        assert process.stdout
        if not (line := await process.stdout.readline()).endswith(b"\n"):
            raise OSError(f"the writing process ended with status {await process.wait()}")
        return msgspec.json.decode(line, type=Reply)


def _send(process: Process, message: Connect | Job) -> None:
    if process.stdin and not process.stdin.is_closing():
        process.stdin.write(msgspec.json.encode(message) + b"\n")
