"""Prompts and tokens in Redis: reading them, keeping them for a reader, and writing them early."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import OutOfMemoryError

from rolloutd.buffer.state.records import GroupRecord
from rolloutd.buffer.store import scripts
from rolloutd.buffer.store.connection import StoreError, store_errors
from rolloutd.buffer.store.keys import Keys
from rolloutd.buffer.store.lease import RunLease
from rolloutd.errors import LimitExceeded, brief

log = logging.getLogger(__name__)

TRANSACTION_BYTES = 4 << 20
"""Redis queues a transaction in the client's query buffer, and hangs up if that overflows."""

_COPIED_BYTES = 6_000  # So few are quicker to copy, as hiredis packs only commands with no view.

ByGroup = Mapping[int, Mapping[str, bytes]]
"""Payloads by group id and name."""


def size_of(payloads: ByGroup) -> int:
    return sum(len(payload) for named in payloads.values() for payload in named.values())


def uncopied(payloads: Mapping[str, bytes]) -> dict[Any, bytes | memoryview]:
    """redis-py copies bytes into a command, but hands a view to the socket as it is."""
    return {
        name: memoryview(data) if len(data) > _COPIED_BYTES else data
        for name, data in payloads.items()
    }


class Payloads:
    def __init__(self, redis: Redis, keys: Keys, lease: RunLease) -> None:
        self._redis = redis
        self._keys = keys
        self._lease = lease
        self._turn = asyncio.Lock()
        self._holds: dict[object, float] = {}  # When each runs out, on the monotonic clock.
        self._sweeping = asyncio.Lock()

    @property
    def held(self) -> bool:
        """A commit must put unused payloads in the trash, and not delete them."""
        return any(time.monotonic() < end for end in self._holds.values())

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

    async def read_named(self, groups: Sequence[GroupRecord]) -> list[dict[str, bytes]]:
        """Like `read`, but only what these records name. They may lack some of their rollouts."""
        names = [list(group.payloads) for group in groups]
        with store_errors():
            async with self._redis.pipeline(transaction=False) as pipe:
                for group, own in zip(groups, names, strict=True):
                    pipe.hmget(self._keys.payload(group.group_id), own)
                stored = await pipe.execute()
        return [
            {name: data for name, data in zip(own, found, strict=True) if data is not None}
            for own, found in zip(names, stored, strict=True)
        ]

    async def sizes(self, groups: Sequence[GroupRecord]) -> list[dict[str, int]]:
        """The bytes in each payload that these records name."""
        names = [list(group.payloads) for group in groups]
        with store_errors():
            async with self._redis.pipeline(transaction=False) as pipe:
                for group, own in zip(groups, names, strict=True):
                    for name in own:
                        pipe.hstrlen(self._keys.payload(group.group_id), name)
                sizes = iter(await pipe.execute())
        return [{name: next(sizes) for name in own} for own in names]

    @asynccontextmanager
    async def hold(self, limit_s: float = math.inf) -> AsyncIterator[None]:
        """No payload is deleted during the block, or its first `limit_s`. Blocks may overlap."""
        async with self._sweeping:
            self._holds[own := object()] = time.monotonic() + limit_s
        try:
            yield
        finally:
            del self._holds[own]
            with _or_later():
                await self.empty_trash()

    @asynccontextmanager
    async def pin(self) -> AsyncIterator[None]:
        """Like `hold`, and it allows `stage`. One such block runs at a time."""
        async with self._turn:
            await self._sweep(self._keys.staged)
            try:
                async with self.hold():
                    yield
            finally:
                with _or_later():
                    await self._sweep(self._keys.staged)

    async def empty_trash(self) -> None:
        """Does nothing during a `hold`."""
        async with self._sweeping:
            if not self.held:
                await self._sweep(self._keys.trash)

    async def stage(self, payloads: ByGroup) -> None:
        """Inside `pin`: writes payloads, which are deleted again unless a commit adopts them."""
        with store_errors():
            try:
                await self._write_listed(payloads, self._keys.staged)
            except OutOfMemoryError:
                raise LimitExceeded(
                    "Redis has no room for the checkpoint beside what the run holds. Raise its "
                    "maxmemory, or call start(fresh=True) first."
                ) from None

    async def write_ahead(self, payloads: ByGroup) -> None:
        """Writes the payloads of the next commit. If that never comes, `tidy` deletes them."""
        await self._write_listed(payloads, self._keys.pending)

    async def overdraw(self, payloads: ByGroup) -> None:
        """Like `write_ahead`, for a Redis that is full."""
        async with self._redis.pipeline(transaction=False) as pipe:
            for group_id, named in payloads.items():
                keys = (self._keys.payload(group_id), self._keys.pending)
                for name, payload in named.items():
                    pipe.eval(scripts.OVERDRAW, 2, *keys, name, payload, f"{group_id} {name}")
            await pipe.execute()

    async def tidy(self, groups: Mapping[int, GroupRecord]) -> None:
        """Deletes what a process left behind when it died inside `hold` or a large commit."""
        with store_errors():
            # A write that was sent twice may have listed its payload again after the commit.
            entries: Any = await self._redis.smembers(self._keys.pending)
            for entry in entries:
                group_id, name = entry.decode().split()
                if (group := groups.get(int(group_id))) and name in group.payloads:
                    await self._redis.srem(self._keys.pending, entry)
        await self._sweep(self._keys.pending)
        await self.empty_trash()
        if not self._turn.locked():
            async with self._turn:
                await self._sweep(self._keys.staged)

    async def _write_listed(self, payloads: ByGroup, listed: str) -> None:
        for part in _in_parts(payloads):
            async with self._redis.pipeline(transaction=True) as pipe:
                pipe.sadd(listed, *(f"{i} {name}" for i in part for name in part[i]))
                for group_id, named in part.items():
                    pipe.hset(self._keys.payload(group_id), mapping=uncopied(named))
                try:
                    await pipe.execute()
                except RedisConnectionError as error:
                    if (size := size_of(part)) <= TRANSACTION_BYTES:
                        raise
                    raise StoreError(
                        f"Redis failed on a payload of {size >> 20} MiB ({brief(error)}). Its "
                        "client-query-buffer-limit and proto-max-bulk-len must be above that."
                    ) from error

    async def _sweep(self, listed: str) -> None:
        arguments = (self._keys.owner, listed, self._lease.token, self._keys.payload(""))
        with store_errors():
            while await self._redis.eval(scripts.SWEEP, 2, *arguments):
                pass


@contextmanager
def _or_later() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        log.warning("unused tokens stay in Redis for now: %s", error)


def _in_parts(payloads: ByGroup) -> Iterator[ByGroup]:
    """Each part fits a transaction, or is one payload."""
    part: dict[int, dict[str, bytes]] = {}
    size = 0
    for group_id, named in payloads.items():
        for name, payload in named.items():
            if part and size + len(payload) > TRANSACTION_BYTES:
                yield part
                part, size = {}, 0
            part.setdefault(group_id, {})[name] = payload
            size += len(payload)
    if part:
        yield part
