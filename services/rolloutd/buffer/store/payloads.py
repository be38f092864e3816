"""Prompts and tokens in Redis: reading them, and what checkpoints need beyond a commit."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import OutOfMemoryError

from rolloutd.buffer.rules.records import GroupRecord
from rolloutd.buffer.store import scripts
from rolloutd.buffer.store.connection import StoreError, store_errors
from rolloutd.buffer.store.keys import Keys
from rolloutd.buffer.store.lease import RunLease
from rolloutd.errors import LimitExceeded

log = logging.getLogger(__name__)


def uncopied(payloads: Mapping[str, bytes]) -> dict[Any, memoryview]:
    """redis-py copies bytes into a command, but hands a view to the socket as it is."""
    return {name: memoryview(data) for name, data in payloads.items()}


class Payloads:
    def __init__(self, redis: Redis, keys: Keys, lease: RunLease) -> None:
        self.pinned = False
        self._redis = redis
        self._keys = keys
        self._lease = lease
        self._turn = asyncio.Lock()

    async def read(self, groups: Sequence[GroupRecord]) -> list[dict[str, bytes]]:
        """Each group's payloads by name. A payload that has since been deleted is left out."""
        if not groups:
            return []
        with store_errors():
            async with self._redis.pipeline(transaction=False) as pipe:
                for group in groups:
                    pipe.hgetall(self._keys.payload(group.group_id))
                stored = await pipe.execute()
        return [{name.decode(): data for name, data in payloads.items()} for payloads in stored]

    @asynccontextmanager
    async def pin(self) -> AsyncIterator[None]:
        """No payload is deleted during the block. One such block runs at a time."""
        async with self._turn:
            await self._sweep()
            self.pinned = True
            try:
                yield
            finally:
                self.pinned = False
                try:
                    await self._sweep()
                except StoreError as error:
                    log.warning("unused tokens stay in Redis for now: %s", error)

    async def stage(self, payloads: Mapping[int, Mapping[str, bytes]]) -> None:
        """Inside `pin`: writes payloads, which are deleted again unless a commit adopts them."""
        members = [f"{group_id} {name}" for group_id in payloads for name in payloads[group_id]]
        with store_errors():
            async with self._redis.pipeline(transaction=True) as pipe:
                pipe.sadd(self._keys.staged, *members)
                for group_id, named in payloads.items():
                    pipe.hset(self._keys.payload(group_id), mapping=uncopied(named))
                try:
                    await pipe.execute()
                except OutOfMemoryError:
                    raise LimitExceeded(
                        "Redis has no room for the checkpoint beside what the run holds. Raise its "
                        "maxmemory, or call start(fresh=True) first."
                    ) from None

    async def tidy(self) -> None:
        """Deletes what a process left behind when it died inside `pin`."""
        if not self._turn.locked():
            async with self._turn:
                await self._sweep()

    async def _sweep(self) -> None:
        keys = self._keys
        for listed in keys.trash, keys.staged:
            arguments = (keys.owner, listed, self._lease.token, keys.payload(""))
            with store_errors():
                while await self._redis.eval(scripts.SWEEP, 2, *arguments):
                    pass
