"""Prompts and tokens in Redis. Any buffer process reads and writes them, with no lease."""

import asyncio
from collections.abc import AsyncGenerator, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import OutOfMemoryError

from rolloutd.buffer.state.records import GroupRecord
from rolloutd.buffer.store import scripts
from rolloutd.buffer.store.connection import Database, StoreError, store_errors
from rolloutd.buffer.store.keys import Keys
from rolloutd.errors import LimitExceeded, brief

COMMAND_BYTES = 4 << 20
"""Redis holds a command in the client's query buffer, and hangs up if that overflows."""

_COPIED_BYTES = (
    6_000  # redis-py hands a view to the socket as it is, but so few are quicker to copy.
)
_NAMES_A_COMMAND = 10_000

ByKey = Mapping[str, Mapping[str, bytes]]
"""Pieces by their group's key, and by name."""


class Pieces:
    def __init__(self, database: Database, keys: Keys) -> None:
        self._database = database
        self._prefix = keys.pieces

    async def read(self, groups: Sequence[GroupRecord]) -> list[dict[str, bytes]]:
        """For each record, the pieces that it names. One that is not in Redis is left out."""
        wanted = [(group.key, group.payloads) for group in groups]
        return [
            {name: data for name, data in zip(names, found, strict=True) if data is not None}
            for (_, names), found in zip(wanted, await self.get(wanted), strict=True)
        ]

    async def read_ahead(
        self, parts: Iterable[Sequence[GroupRecord]]
    ) -> AsyncGenerator[Iterable[tuple[GroupRecord, dict[str, bytes]]]]:
        """Gives each part's records with their pieces, and reads the next part meanwhile."""
        rest = iter(parts)
        reading = asyncio.ensure_future(self.read(part := next(rest, ())))
        try:
            while part:
                pairs = zip(part, await reading, strict=True)
                reading = asyncio.ensure_future(self.read(part := next(rest, ())))
                yield pairs
        finally:
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)

    async def get(self, wanted: Iterable[tuple[str, Iterable[str]]]) -> list[list[bytes | None]]:
        return await self._run([("HMGET", self._prefix + key, *names) for key, names in wanted])

    async def names(self, keys: Collection[str]) -> dict[str, set[str]]:
        """By key: the names of all that Redis has under it."""
        found = await self._run([("HKEYS", self._prefix + key) for key in keys])
        return {key: set(map(bytes.decode, own)) for key, own in zip(keys, found, strict=True)}

    async def check(self, groups: Sequence[GroupRecord]) -> None:
        """Raises StoreError unless Redis has all that these records name."""
        stored = await self.names([group.key for group in groups])
        if lost := [group for group in groups if not stored[group.key].issuperset(group.payloads)]:
            raise StoreError(f"Redis has lost the new tokens of {len(lost)} groups")

    async def keys(self) -> set[str]:
        with store_errors():
            parts = [part async for part in self._database.scan(f"{self._prefix}*")]
        return {key.decode().removeprefix(self._prefix) for part in parts for key in part}

    async def write(self, pieces: ByKey, *, overdraw: bool = True) -> None:
        """Returns once a replica of Redis has them too, if there is one.

        Raises:
            LimitExceeded: Redis is full, and `overdraw` is off.
        """
        with store_errors():
            try:
                await self._database.run(list(self._writes(pieces)), durable=True)
            except OutOfMemoryError:
                if not overdraw:
                    raise LimitExceeded("Redis is full") from None
                commands = [
                    ("EVAL", scripts.OVERDRAW, 1, self._prefix + key, name, memoryview(data))
                    for key, named in pieces.items()
                    for name, data in named.items()
                ]
                await self._database.run(commands, durable=True)
            except RedisConnectionError as error:
                size = max(len(data) for named in pieces.values() for data in named.values())
                if size <= COMMAND_BYTES:
                    raise
                raise StoreError(
                    f"Redis failed on a piece of {size >> 20} MiB ({brief(error)}). Its "
                    "client-query-buffer-limit and proto-max-bulk-len must be above that."
                ) from error

    async def delete(self, unused: Iterable[tuple[str, Sequence[str] | None]]) -> None:
        """Takes keys, each with names. None stands for all."""
        commands: list[tuple[Any, ...]] = []
        for key, names in unused:
            if names is None:
                commands.append(("UNLINK", self._prefix + key))
            for start in range(0, len(names or ()), _NAMES_A_COMMAND):
                some = (names or ())[start : start + _NAMES_A_COMMAND]
                commands.append(("HDEL", self._prefix + key, *some))
        await self._run(commands)

    def _writes(self, pieces: ByKey) -> Iterator[tuple[Any, ...]]:
        for key, named in pieces.items():
            fields: list[Any] = []
            size = 0
            for name, data in named.items():
                if fields and size + len(data) > COMMAND_BYTES:
                    yield "HSET", self._prefix + key, *fields
                    fields, size = [], 0
                fields += name, memoryview(data) if len(data) > _COPIED_BYTES else data
                size += len(data)
            if fields:
                yield "HSET", self._prefix + key, *fields

    async def _run(self, commands: Sequence[tuple[Any, ...]]) -> list[Any]:
        if not commands:
            return []
        with store_errors():
            return await self._database.run(commands)
