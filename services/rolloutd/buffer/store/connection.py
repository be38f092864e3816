"""Connecting to Redis, with a bound on every wait."""

import asyncio
import functools
import logging
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any, cast
from urllib.parse import urlsplit

from redis.asyncio import BlockingConnectionPool, Connection, Redis, SSLConnection
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import MasterNotFoundError, Sentinel, SentinelConnectionPool
from redis.backoff import ExponentialBackoff
from redis.exceptions import RedisError

from rolloutd.buffer.store.cluster import ANSWER_S, UNREACHABLE, Address, Cluster
from rolloutd.buffer.store.pipeline import Command, checked, send
from rolloutd.errors import SetupError, Unavailable, brief
from rolloutd.system.aio import keep_cancellation, run_side_by_side

log = logging.getLogger(__name__)

OLDEST_MAJOR_VERSION = 7

_CLUSTER_URL = "redis+cluster://:PASSWORD@HOST:PORT,HOST:PORT"
_RETRY = Retry(ExponentialBackoff(cap=1, base=0.1), retries=4)
_OPTIONS: dict[str, Any] = {
    "max_connections": 32,
    "timeout": 30,  # For a free connection.
    "socket_connect_timeout": 2,
    "socket_timeout": 30,
    "socket_read_size": 1 << 20,  # Each read has its own timer, and redis-py's default is 64 KiB.
    "retry": _RETRY,
}


class StoreError(Unavailable):
    """Redis failed, or refused this process. The ledger in memory may now be wrong."""


class _BlockingSentinelPool(SentinelConnectionPool, BlockingConnectionPool):  # type: ignore[misc]
    """Sentinel's own pool fails a call when all of its connections are busy."""

    async def is_replaced(self, connection: Connection) -> bool:
        primary: Address = await self.get_master_address()  # type: ignore[no-untyped-call]
        return primary != (connection.host, connection.port)


@contextmanager
def store_errors() -> Iterator[None]:
    try:
        # redis-py sends through asyncio.wait_for, which on Python 3.11 can swallow a cancellation.
        with keep_cancellation():
            yield
    except RedisError as error:
        raise StoreError(f"Redis failed: {_describe(error)}") from error


class Database:
    """One server, or the shards of a cluster. Its methods raise redis-py's errors.

    `records` leads to the primary that holds the keys with `{RUN}` in them. After a failover or
    a move of their slot it does so again, at the latest after `reconnect`.
    """

    def __init__(self, records: Redis, cluster: Cluster | None = None) -> None:
        self.records = records
        self.url = ""  # For another process to connect with.
        self._cluster = cluster

    async def run(self, commands: Sequence[Command], *, durable: bool = False) -> list[Any]:
        """Gives the raw replies, after one round trip to each shard.

        Each command has one key, and is safe to repeat. With `durable`, a replica of each shard
        has what the commands changed, unless that shard has no replica in step.
        """
        if not commands:
            return []
        if self._cluster:
            return await self._cluster.run(commands, durable=durable)
        pool = self.records.connection_pool
        is_replaced = pool.is_replaced if isinstance(pool, _BlockingSentinelPool) else None
        attempt = functools.partial(
            send, self.records, commands, durable=durable, is_replaced=is_replaced
        )
        return checked(await _RETRY.call_with_retry(attempt, lambda _: self.reconnect()))

    async def scan(self, pattern: str) -> AsyncIterator[list[bytes]]:
        """May give a key twice, and may miss one whose slot moves meanwhile."""
        for server in (await self.primaries()).values():
            cursor = None
            while cursor != 0:
                cursor, keys = await server.scan(cursor or 0, match=pattern, count=1000)
                if keys:
                    yield cast(list[bytes], keys)

    async def is_full(self, share: float) -> bool:
        """Whether any primary is past that share of its memory limit."""
        if not self._cluster:
            return _is_past(await self.records.info("memory"), share)
        primaries = await self.primaries()
        return any(await run_side_by_side(_shard_is_past(*p, share) for p in primaries.items()))

    async def primaries(self) -> dict[str, Redis]:
        """By HOST:PORT in a cluster. A lone server's name is empty."""
        if not self._cluster:
            return {"": self.records}
        found = await self._cluster.primaries()
        return {f"{host}:{port}": server for (host, port), server in found.items()}

    async def reconnect(self) -> None:
        """Drops the idle connections of `records`. They may lead to a demoted node."""
        try:
            await self.records.connection_pool.disconnect(inuse_connections=False)
        except (RedisError, OSError) as error:
            log.warning("a connection to Redis did not close in good order: %s", brief(error))


@asynccontextmanager
async def connect(url: str, run: str) -> AsyncIterator[Database]:
    """Connects, and refuses a server that could not keep a run."""
    async with AsyncExitStack() as stack:
        scheme, place = url.partition("://")[0], _place(url)
        try:
            if scheme.endswith("+cluster"):
                database = _to_cluster(url, run, stack)
            elif scheme.endswith("+sentinel"):
                database = Database(_through_sentinels(url, stack))
            else:
                pool = BlockingConnectionPool.from_url(url, **_OPTIONS)
                database = Database(Redis.from_pool(pool))
        except ValueError:  # The error's text may quote part of the password.
            form = _CLUSTER_URL if "cluster" in scheme else "redis://:PASSWORD@HOST:PORT/DB"
            raise SetupError(
                f"redis_url is not valid. It must look like {form}, with "
                "special characters in the password percent-encoded."
            ) from None
        database.url = url
        await stack.enter_async_context(database.records)
        try:
            for shard, server in (await database.primaries()).items():
                place = shard or place
                _check(await server.info(), place, in_cluster=bool(shard))
        except (RedisError, TypeError) as error:  # TypeError is for an unknown option in the URL.
            raise SetupError(f"cannot reach Redis at {place}: {_describe(error)}") from None
        yield database


def _describe(error: Exception) -> str:
    if isinstance(error, MasterNotFoundError):  # The error's text lists the connections' settings.
        return "no sentinel names a primary, or none accepts sentinel_password"
    return brief(error)


def _place(url: str) -> str:
    """Where the URL points, without its password."""
    rest = url.partition("://")[2]
    return rest.rpartition("@")[2].partition("?")[0].removesuffix("/0")


def _split(url: str, default_port: int, db: str = "") -> tuple[list[Address], dict[str, Any]]:
    """The hosts of a URL that lists several, and the options for a connection."""
    parts = urlsplit(url)
    login, _, hosts = parts.netloc.rpartition("@")
    options: dict[str, Any] = dict(parse_url(f"redis://{login}@unused/{db}?{parts.query}"))
    del options["host"]
    options["ssl"] = parts.scheme.startswith("rediss")
    places = [urlsplit(f"//{host}") for host in hosts.split(",")]
    return [(place.hostname or "", place.port or default_port) for place in places], options


def _through_sentinels(url: str, stack: AsyncExitStack) -> Redis:
    """redis[s]+sentinel://:PASSWORD@HOST:PORT,HOST:PORT/PRIMARY/DB?sentinel_password=..."""
    primary, _, db = urlsplit(url).path.strip("/").partition("/")
    if not primary:
        raise ValueError("no name of the primary")
    places, options = _split(url, 26379, db)
    of_sentinels = {key: value for key, value in options.items() if key.startswith("ssl")}
    of_sentinels |= {"password": options.pop("sentinel_password", None), "socket_timeout": 1}
    sentinels = Sentinel(
        places, sentinel_kwargs=of_sentinels | {"retry": None}, **_OPTIONS | options
    )
    for sentinel in sentinels.sentinels:
        stack.push_async_callback(sentinel.aclose)
    redis: Redis = sentinels.master_for(primary, connection_pool_class=_BlockingSentinelPool)
    return redis


def _to_cluster(url: str, run: str, stack: AsyncExitStack) -> Database:
    if urlsplit(url).path not in ("", "/", "/0"):
        raise ValueError("a cluster has only database 0")
    seeds, options = _split(url, 6379)
    options = _OPTIONS | options
    kind = SSLConnection if options.pop("ssl") else Connection

    def open_server(address: Address) -> Redis:
        # The cluster does the repeating, as the next try may belong on another node.
        own: dict[str, Any] = options | {"host": address[0], "port": address[1], "retry": None}
        return Redis.from_pool(BlockingConnectionPool(connection_class=kind, **own))

    cluster = Cluster(seeds, open_server)
    stack.push_async_callback(cluster.aclose)
    # The cluster stands in for the sentinels: each new connection asks it for the primary.
    tag, tls = f"{{{run}}}", kind is SSLConnection
    pool = _BlockingSentinelPool(tag, cluster, ssl=tls, **options)  # type: ignore[no-untyped-call]
    return Database(Redis.from_pool(pool), cluster)


def survives_restart(info: Mapping[str, Any]) -> bool:
    return bool(info.get("aof_enabled") or info.get("connected_slaves"))


def memory_limit(info: Mapping[str, Any]) -> int:
    """In bytes. With no maxmemory, it is half of the server's machine, as Redis forks to save."""
    return int(info.get("maxmemory") or info.get("total_system_memory", 0) // 2)


def _is_past(memory: Mapping[str, Any], share: float) -> bool:
    used: int = memory["used_memory"] - memory.get("mem_not_counted_for_evict", 0)
    return 0 < share * memory_limit(memory) < used


async def _shard_is_past(place: str, server: Redis, share: float) -> bool:
    """A shard that is down must not end the leader's term. Its replica is about to take over."""
    try:
        async with asyncio.timeout(ANSWER_S):
            return _is_past(await server.info("memory"), share)
    except UNREACHABLE as error:
        log.warning("Redis at %s does not answer: %s", place, brief(error))
        return False


def _check(info: dict[str, Any], place: str, *, in_cluster: bool) -> None:
    version, policy = str(info["redis_version"]), info.get("maxmemory_policy", "noeviction")
    if int(version.partition(".")[0]) < OLDEST_MAJOR_VERSION:
        raise SetupError(f"Redis at {place} is version {version}; rolloutd needs 7.0 or newer")
    if info.get("cluster_enabled") and not in_cluster:
        raise SetupError(f"Redis at {place} is in cluster mode. Give redis_url as {_CLUSTER_URL}")
    if policy != "noeviction":
        raise SetupError(
            f"Redis at {place} has maxmemory-policy {policy}, so it would delete groups in "
            "silence when it is full. Set it to noeviction."
        )
    if not survives_restart(info):
        log.warning("Redis at %s has appendonly off, so its restart would lose the run", place)
