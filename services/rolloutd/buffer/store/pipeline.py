"""Raw commands to one Redis server, in one round trip. This is the path of every token."""

import asyncio
import logging
import math
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from redis import exceptions
from redis.asyncio import Redis
from redis.asyncio.connection import AbstractConnection

log = logging.getLogger(__name__)

Command = tuple[Any, ...]

_REPLICATION = ("INFO", "replication")
_REPLACED = "a replica has replaced the primary"
_REPLICA_WAIT_MS = 1_000
_REPLICA_TRIES = 90  # By default, Redis drops a replica that has been silent for 60 s.


async def send(
    server: Redis,
    commands: Sequence[Command],
    *,
    durable: bool = False,
    is_replaced: Callable[[Any], Awaitable[bool]] | None = None,
) -> list[Any]:
    """Tries once. A command that the server refuses has the error in place of its reply.

    A primary that was frozen or cut off takes writes until it hears of its successor, and then
    forgets them. It looks like one whose replica has died, so `is_replaced` must ask others
    about the server of the connection that it is given.
    """
    pool = server.connection_pool
    connection = await pool.get_connection()
    try:
        if not durable:
            return await _exchange(connection, commands)
        *replies, replication = await _exchange(connection, [*commands, _REPLICATION])
        confirmed = await _wait_for_replica(connection, replication)
        if not confirmed and is_replaced and await is_replaced(connection):
            raise exceptions.ConnectionError(_REPLACED)
        return replies
    except BaseException:  # Replies may still be on their way, and the next caller would get them.
        await connection.disconnect(nowait=True)
        raise
    finally:
        await pool.release(connection)


def checked(replies: list[Any]) -> list[Any]:
    for reply in replies:
        if isinstance(reply, exceptions.RedisError):
            raise reply
    return replies


async def _exchange(connection: AbstractConnection, commands: Sequence[Command]) -> list[Any]:
    await connection.send_packed_command(connection.pack_commands(commands))
    try:
        async with asyncio.timeout(connection.socket_timeout):  # A timer for each reply is costly.
            return [await _reply(connection) for _ in commands]
    except TimeoutError:
        raise exceptions.TimeoutError("Redis did not answer in time") from None


async def _reply(connection: AbstractConnection) -> Any:
    try:
        return await connection.read_response(timeout=math.inf)
    except exceptions.ReadOnlyError as error:  # A new connection may lead to the new primary.
        raise exceptions.ConnectionError(str(error)) from error
    except exceptions.ResponseError as error:
        return error


async def _wait_for_replica(connection: AbstractConnection, replication: Any) -> bool:
    """True once a replica has this connection's writes, and False if no replica is in step."""
    for tries in range(_REPLICA_TRIES):
        checked([replication])
        if b"role:master" not in replication:
            raise exceptions.ConnectionError(_REPLACED)
        # A replica that still waits for its snapshot is not online.
        if not (offsets := re.findall(rb"state=online,offset=(\d+)", replication)):
            return False
        wait = ("WAIT", 1, _REPLICA_WAIT_MS)
        confirmed, replication = await _exchange(connection, [wait, _REPLICATION])
        if isinstance(confirmed, exceptions.RedisError):
            continue  # A failover ends the wait so, and the role tells.
        # A replica is online, at offset 0, as it loads its snapshot.
        if confirmed or not any(map(int, offsets)):
            return bool(confirmed)
        if tries == 1:
            log.warning("no replica has confirmed the last write yet; the run waits")
    checked([confirmed])
    raise exceptions.RedisError(f"no replica confirmed a write in {_REPLICA_TRIES} tries")
