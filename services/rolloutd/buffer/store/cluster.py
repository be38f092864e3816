"""Routes commands over the shards of a Redis Cluster.

redis-py's own cluster client cannot keep a WAIT on the connection that wrote, which is the only
one that a WAIT covers.
"""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from redis import exceptions
from redis.asyncio import Redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from rolloutd.buffer.store.pipeline import Command, checked, send
from rolloutd.errors import brief
from rolloutd.system.aio import run_side_by_side

Address = tuple[str, int]

ANSWER_S = 2  # A node that is silent for this long is passed over, where another will do.
UNREACHABLE = (exceptions.ConnectionError, exceptions.TimeoutError, TimeoutError)

_PASSING = (*UNREACHABLE, exceptions.AskError, exceptions.ClusterDownError)
_FAILOVER_S = 45  # By default, a cluster gives a primary up after 15 s, and then holds an election.


class Cluster:
    def __init__(self, seeds: Sequence[Address], open_server: Callable[[Address], Redis]) -> None:
        self._seeds = seeds
        self._open_server = open_server
        self._servers: dict[Address, Redis] = {}
        self._owners: list[Address | None] = []  # By slot.
        self._replicas: dict[Address, list[Address]] = {}  # By primary.
        self._suspect: Address | None = None  # The last primary to fail a call.
        self._refreshing = asyncio.Lock()
        self._refreshed_at = 0.0

    async def aclose(self) -> None:
        await run_side_by_side(server.aclose() for server in self._servers.values())

    async def primaries(self) -> dict[Address, Redis]:
        await self._refresh()
        return {address: self._server(address) for address in self._replicas}

    async def discover_master(self, key: str) -> Address:
        """The primary that holds the key now. redis-py's pool for Sentinel calls this."""
        await self._refresh()
        return self._owner(key)

    async def run(self, commands: Sequence[Command], *, durable: bool) -> list[Any]:
        """Repeats what a failover or a moving slot kept from running, in the order of each key."""
        keys = [command[3 if command[0] == "EVAL" else 1] for command in commands]
        replies: list[Any] = [None] * len(commands)
        left: Sequence[int] = range(len(commands))
        moving: dict[str | bytes, Address] = {}
        deadline, pause = time.monotonic() + _FAILOVER_S, 0.0

        async def run_on(address: Address, numbers: list[int]) -> None:
            own: list[Command] = []
            places = {}
            for number in numbers:
                if keys[number] in moving:
                    own.append(("ASKING",))
                places[number] = len(own)
                own.append(commands[number])
            server, replicas = self._server(address), self._replicas.get(address, ())
            try:
                answers = await send(
                    server, own, durable=durable, is_replaced=lambda _: self._any_promoted(replicas)
                )
            except UNREACHABLE as error:
                answers, self._suspect = [error] * len(own), address
            for number, place in places.items():
                replies[number] = answers[place]

        while True:
            shards = defaultdict(list)
            for number in left:
                shards[moving.get(keys[number]) or self._owner(keys[number])].append(number)
            runs = [run_on(*shard) for shard in shards.items()]
            await (runs[0] if len(runs) == 1 else run_side_by_side(runs))
            failed = {keys[n]: replies[n] for n in left if isinstance(replies[n], _PASSING)}
            if not failed or time.monotonic() > deadline:
                return checked(replies)
            left = [number for number in left if keys[number] in failed]
            moving = {
                key: (error.host or self._owner(key)[0], error.port)
                for key, error in failed.items()
                if type(error) is exceptions.AskError  # MOVED is a subclass, and is in the new map.
            }
            await asyncio.sleep(pause)
            pause = min(0.5, 2 * pause + 0.01)
            await self._refresh()

    async def _any_promoted(self, replicas: Sequence[Address]) -> bool:
        for replica in replicas:
            try:
                if b"role:master" in await self._ask(replica, ("INFO", "replication")):
                    return True
            except UNREACHABLE:
                await self._refresh()  # The map soon leaves a dead replica out.
        return False

    async def _ask(self, address: Address, command: Command) -> Any:
        async with asyncio.timeout(ANSWER_S):
            return checked(await send(self._server(address), [command]))[0]

    def _owner(self, key: str | bytes) -> Address:
        slot = key_slot(key.encode() if isinstance(key, str) else key)
        if not (owner := self._owners[slot]):
            raise exceptions.ClusterDownError(f"no node of the cluster serves slot {slot}")
        return owner

    def _server(self, address: Address) -> Redis:
        if address not in self._servers:
            self._servers[address] = self._open_server(address)
        return self._servers[address]

    async def _refresh(self) -> None:
        """Asks a node at random, since any one may be cut off and have an old map."""
        called_at = time.monotonic()
        async with self._refreshing:
            if self._refreshed_at > called_at:  # One answer does for all who waited meanwhile.
                return
            started_at = time.monotonic()
            nodes = list({*self._seeds, *self._replicas}.union(*self._replicas.values()))
            random.shuffle(nodes)
            for host, port in sorted(nodes, key=lambda node: node == self._suspect):
                try:
                    ranges = await self._ask((host, port), ("CLUSTER", "SLOTS"))
                except UNREACHABLE as error:
                    fault = f"{host}:{port}: {brief(error)}"
                    continue
                if ranges:
                    self._read_map(ranges, host)
                    self._refreshed_at = started_at
                    return
                fault = f"{host}:{port} knows of no slots"
            raise exceptions.ConnectionError(f"no node gave the cluster's map. {fault}")

    def _read_map(self, ranges: list[Any], asked_host: str) -> None:
        self._owners, self._replicas = [None] * REDIS_CLUSTER_HASH_SLOTS, {}
        for first, last, *nodes in ranges:
            # A node without a host is on the one that was asked.
            shard = [(host.decode() if host else asked_host, port) for host, port, *_ in nodes]
            self._owners[first : last + 1] = [shard[0]] * (last + 1 - first)
            self._replicas[shard[0]] = shard[1:]
