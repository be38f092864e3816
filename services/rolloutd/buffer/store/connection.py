"""Connecting to Redis, with a bound on every wait."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from urllib.parse import urlsplit

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import ExponentialBackoff
from redis.exceptions import RedisError

from rolloutd.errors import SetupError, Unavailable, brief


class StoreError(Unavailable):
    """Redis failed, or refused this process. Whatever it holds in memory may be wrong."""


@contextmanager
def store_errors() -> Iterator[None]:
    task = asyncio.current_task()
    cancellations = task.cancelling() if task else 0
    try:
        yield
    except RedisError as error:
        raise StoreError(f"Redis failed: {brief(error)}") from error
    # redis-py sends through asyncio.wait_for, which on Python 3.11 can swallow a cancellation.
    if task and task.cancelling() > cancellations:
        raise asyncio.CancelledError


@asynccontextmanager
async def connect(url: str) -> AsyncIterator[Redis]:
    try:
        pool = BlockingConnectionPool.from_url(
            url,
            max_connections=32,
            timeout=30,
            socket_connect_timeout=2,
            socket_timeout=30,
            retry=Retry(ExponentialBackoff(cap=1, base=0.1), retries=4),
        )
    except ValueError as error:
        raise SetupError(f"redis_url is not valid: {error}") from None
    async with Redis.from_pool(pool) as redis:
        try:
            await redis.ping()
        except RedisError as error:
            parts = urlsplit(url)
            place = parts.netloc.rpartition("@")[2] or parts.path  # Without the password.
            raise SetupError(f"cannot reach Redis at {place}: {brief(error)}") from None
        yield redis
