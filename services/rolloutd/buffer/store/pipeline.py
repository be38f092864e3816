"""Raw commands to one Redis server, in one round trip. This is the path of every token."""

import logging
import re
from collections.abc import Sequence
from typing import Any

from redis import exceptions
from redis.asyncio import Redis
from redis.asyncio.connection import AbstractConnection

log = logging.getLogger(__name__)

Command = tuple[Any, ...]

_REPLICATION = ("INFO", "replication")
_REPLICA_WAIT_MS = 1_000
_REPLICA_TRIES = 90  # By default, Redis drops a replica that has been silent for 60 s.


async def send(server: Redis, commands: Sequence[Command], *, durable: bool = False) -> list[Any]:
    """Tries once. A command that the server refuses has the error in place of its reply."""
    pool = server.connection_pool
    connection = await pool.get_connection()
    try:
        if not durable:
            return await _exchange(connection, commands)
        *replies, replication = await _exchange(connection, [*commands, _REPLICATION])
        await _wait_for_replica(connection, replication)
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
    replies = []
    for _ in commands:
        try:
            replies.append(await connection.read_response())
        except exceptions.ReadOnlyError as error:  # A new connection may lead to the new primary.
            raise exceptions.ConnectionError(str(error)) from error
        except exceptions.ResponseError as error:
            replies.append(error)
    return replies


async def _wait_for_replica(connection: AbstractConnection, replication: Any) -> None:
    """Returns once a replica has this connection's writes, or no replica is in step."""
    for tries in range(_REPLICA_TRIES):
        checked([replication])
        if b"role:master" not in replication:
            raise exceptions.ConnectionError("the primary has become a replica")
        # A replica that still waits for its snapshot is not online.
        if not (offsets := re.findall(rb"state=online,offset=(\d+)", replication)):
            return
        wait = ("WAIT", 1, _REPLICA_WAIT_MS)
        confirmed, replication = await _exchange(connection, [wait, _REPLICATION])
        if isinstance(confirmed, exceptions.RedisError):
            continue  # A failover ends the wait so, and the role tells.
        # A replica is online, at offset 0, as it loads its snapshot.
        if confirmed or not any(map(int, offsets)):
            return
        if tries == 1:
            log.warning("no replica has confirmed the last write yet; the run waits")
    checked([confirmed])
    raise exceptions.RedisError(f"no replica confirmed a write in {_REPLICA_TRIES} tries")
