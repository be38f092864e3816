"""The leader's end of a writing process."""

import asyncio

import msgspec

from rolloutd.buffer.store.store import Store
from rolloutd.buffer.writing.jobs import Connect, Job, Reply
from rolloutd.system.helper import AsyncHelper


class Link(AsyncHelper):
    def __init__(self, store: Store, run: str) -> None:
        super().__init__("rolloutd.buffer.writing.process")
        self._connect = Connect(store.database.url, run, store.lease.token)

    async def write(self, job: Job, timeout: float) -> Reply:
        """Raises OSError. The job goes as JSON, which costs the leader far less than a pickle."""
        try:
            async with asyncio.timeout(timeout):
                reply: Reply = await self.call(self._connect, msgspec.json.encode(job))
        except TimeoutError:
            raise OSError(f"a write did not end within {timeout:.0f} s") from None
        return reply
