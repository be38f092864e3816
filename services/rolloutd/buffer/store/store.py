"""One run in Redis, as seen by a process that wants to schedule it."""

import secrets
from collections.abc import Sequence
from importlib.resources import files
from typing import Any, Literal

import msgspec
from redis.asyncio import Redis

from rolloutd.buffer.rules.ledger import Changes, Ledger
from rolloutd.buffer.rules.records import (
    FORMAT_VERSION,
    BatchRecord,
    GroupRecord,
    RunRecord,
    Weights,
)
from rolloutd.buffer.store.connection import StoreError, store_errors
from rolloutd.buffer.store.keys import Keys
from rolloutd.config import Config
from rolloutd.errors import SetupError

# Sent whole each time: a NOSCRIPT error inside MULTI would come after the payloads were written.
_COMMIT = files(__package__).joinpath("commit.lua").read_text()
_LEASE = files(__package__).joinpath("lease.lua").read_text()

_REPLICA_WAIT_MS = 5_000


class Store:
    def __init__(self, redis: Redis, config: Config) -> None:
        self._redis = redis
        self._config = config
        self._keys = Keys(config.run)
        self._process = secrets.token_hex(8)
        self._token = ""
        self._sequence = 0
        self._committed_run = b""

    async def acquire(self) -> bool:
        """Tries for the run's lease, under a new fencing token."""
        self._token = f"{self._process}:{secrets.token_hex(8)}"
        return await self._lease("acquire")

    async def renew(self) -> None:
        if not await self._lease("renew"):
            raise StoreError("the run's lease ran out")

    async def release(self) -> None:
        await self._lease("release")

    async def _lease(self, action: Literal["acquire", "renew", "release"]) -> bool:
        lease_ms = max(1, round(self._config.production.lease_s * 1000))
        with store_errors():
            held = await self._redis.eval(
                _LEASE, 1, self._keys.owner, action, self._token, lease_ms
            )
        return bool(held)

    async def load(self) -> Ledger:
        """Reads the run's records. Hold the lease, so that they stand still."""
        keys, redis = self._keys, self._redis
        with store_errors():
            sequence, stored = await redis.mget(keys.sequence, keys.run)
            run = self._decode_run(stored)
            groups = {key: value async for key, value in redis.hscan_iter(keys.groups, count=1000)}
            batches = await redis.hvals(keys.batches)
        self._sequence, self._committed_run = int(sequence or 0), b""
        return Ledger(
            self._config,
            run,
            (msgspec.json.decode(group, type=GroupRecord) for group in groups.values()),
            (msgspec.json.decode(batch, type=BatchRecord) for batch in batches),
        )

    def _decode_run(self, stored: bytes | str | None) -> RunRecord:
        if stored is None:
            return RunRecord(Weights.new(0, self._config.model))
        if (version := msgspec.json.decode(stored)["format_version"]) > FORMAT_VERSION:
            raise SetupError(
                f"Redis holds the run '{self._config.run}' in format {version}, but this release "
                f"of rolloutd reads up to format {FORMAT_VERSION}"
            )
        return msgspec.json.decode(stored, type=RunRecord)

    async def commit(self, ledger: Ledger, *, replicate: bool = False) -> None:
        """Writes the ledger's changes atomically. `replicate` waits for a replica, if any."""
        changes, run = ledger.take_changes(), msgspec.json.encode(ledger.run)
        if not (changes.groups or changes.batches or run != self._committed_run):
            return
        keys = self._keys
        with store_errors():
            # Payloads go beside the script and not through it, since Lua would copy them.
            async with self._redis.pipeline(transaction=True) as pipe:
                for group_id, payloads in changes.payloads.items():
                    for name, payload in payloads.items():
                        pipe.hset(keys.payload(group_id), name, payload)
                pipe.eval(
                    *(_COMMIT, 5, keys.owner, keys.sequence, keys.run, keys.groups, keys.batches),
                    *(self._token, self._sequence + 1, run, self._describe(changes)),
                )
                outcome = (await pipe.execute())[-1].decode()
            if outcome != "ok":
                raise StoreError(f"commit refused: {outcome}")
            self._sequence, self._committed_run = self._sequence + 1, run
            if replicate:
                await self._wait_for_replica()

    def _describe(self, changes: Changes) -> bytes:
        keys, encode = self._keys, msgspec.json.encode
        groups = []
        for group_id, (old, new) in changes.groups.items():
            entry: dict[str, Any] = {"id": str(group_id), "payloads": keys.payload(group_id)}
            written = set(changes.payloads.get(group_id, ()))
            if old:
                entry["from"] = keys.status(old.task_name, old.status)
                written |= old.payloads
            if new:
                entry["to"] = keys.status(new.task_name, new.status)
                entry["record"] = encode(new).decode()
                entry["unused"] = written - new.payloads
            groups.append(entry)
        batches = [
            {"step": str(step)} | ({"record": encode(batch).decode()} if batch else {})
            for step, batch in changes.batches.items()
        ]
        return encode({"groups": groups, "batches": batches})

    async def _wait_for_replica(self) -> None:
        if not (await self._redis.info("replication")).get("connected_slaves"):
            return
        # WAIT covers only what its own connection wrote, so write something after the commit.
        async with self._redis.pipeline(transaction=False) as pipe:
            pipe.append(self._keys.sequence, "")
            pipe.wait(1, _REPLICA_WAIT_MS)
            if not (await pipe.execute())[-1]:
                raise StoreError(f"no replica confirmed a commit within {_REPLICA_WAIT_MS} ms")

    async def read_payloads(self, groups: Sequence[GroupRecord]) -> list[dict[str, bytes]]:
        """Each group's payloads by name. A payload that has since been deleted is left out."""
        with store_errors():
            async with self._redis.pipeline(transaction=False) as pipe:
                for group in groups:
                    pipe.hgetall(self._keys.payload(group.group_id))
                stored = await pipe.execute()
        return [{name.decode(): data for name, data in payloads.items()} for payloads in stored]
