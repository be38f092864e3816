"""Reads records for queries and charts. It never reads tokens, and never changes anything."""

from collections.abc import Sequence
from typing import Any

import msgspec
from redis.asyncio import Redis

from rolloutd.buffer.state.records import BatchRecord, GroupRecord
from rolloutd.buffer.store.connection import store_errors
from rolloutd.buffer.store.keys import Keys

_decode_group = msgspec.json.Decoder(GroupRecord).decode
_decode_batch = msgspec.json.Decoder(BatchRecord).decode


class Reader:
    def __init__(self, redis: Redis, keys: Keys) -> None:
        self._redis = redis
        self._keys = keys

    async def groups(self, group_ids: Sequence[int]) -> list[GroupRecord]:
        return [_decode_group(record) for record in await self._get(self._keys.groups, group_ids)]

    async def batch(self, train_step: int) -> BatchRecord | None:
        return next(map(_decode_batch, await self._get(self._keys.batches, [train_step])), None)

    async def history(self, steps: Sequence[int]) -> list[BatchRecord]:
        return [_decode_batch(record) for record in await self._get(self._keys.history, steps)]

    async def _get(self, key: str, fields: Sequence[int]) -> list[Any]:
        """Leaves out what is not there."""
        if not fields:
            return []
        with store_errors():
            return list(filter(None, await self._redis.hmget(key, list(map(str, fields)))))
