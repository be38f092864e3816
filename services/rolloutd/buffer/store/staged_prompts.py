"""Writes a checkpoint's prompt tables to Redis beside the run's own, for a commit to swap in."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from redis.asyncio import Redis
from redis.exceptions import OutOfMemoryError, RedisError

from rolloutd.buffer.state.prompt_table import PromptTable, Staged
from rolloutd.buffer.store.connection import store_errors
from rolloutd.buffer.store.keys import Keys
from rolloutd.buffer.store.pieces import COMMAND_BYTES
from rolloutd.errors import LimitExceeded, brief

log = logging.getLogger(__name__)

_KEPT_S = 24 * 3600  # Redis deletes what a process that died has staged.


@asynccontextmanager
async def staged_prompts(
    redis: Redis, keys: Keys, tables: Mapping[str, PromptTable]
) -> AsyncIterator[Staged]:
    """The hash is deleted after the block, unless a commit has taken it."""
    key, parts, fields = keys.staged_prompts(secrets.token_hex(4)), _in_parts(tables), 0
    try:
        with store_errors():
            while part := await asyncio.to_thread(next, parts, None):
                async with redis.pipeline(transaction=True) as pipe:
                    pipe.hset(key, mapping=part)
                    pipe.expire(key, _KEPT_S)
                    try:
                        await pipe.execute()
                    except OutOfMemoryError:
                        raise LimitExceeded(
                            "Redis has no room for the checkpoint's prompts beside the run's. "
                            "Raise its maxmemory, or call start(fresh=True) first."
                        ) from None
                fields += len(part)
        yield Staged(key, fields)
    finally:
        try:
            await redis.unlink(key)
        except (RedisError, OSError) as error:
            log.warning("%s stays in Redis for up to a day: %s", key, brief(error))


def _in_parts(tables: Mapping[str, PromptTable]) -> Iterator[dict[Any, bytes]]:
    part: dict[str, bytes] = {}
    size = 0
    for task_name, table in tables.items():
        for name, stored in table.stored():
            value = msgspec.json.encode(stored)
            if part and size + len(value) > COMMAND_BYTES:
                yield part
                part, size = {}, 0
            part[f"{task_name} {name}"] = value
            size += len(value)
    if part:
        yield part
