"""One run's records in Redis: loading them, and committing each step."""

import asyncio
import logging
from collections.abc import Collection
from itertools import islice
from typing import Any

import msgspec
from redis.asyncio import Redis
from redis.exceptions import OutOfMemoryError

from rolloutd.buffer.rules.ledger import Changes, Ledger
from rolloutd.buffer.rules.records import (
    FORMAT_VERSION,
    MEMORY_PARTS,
    BatchRecord,
    GroupRecord,
    Receipt,
    RunRecord,
    Weights,
)
from rolloutd.buffer.store import scripts
from rolloutd.buffer.store.connection import StoreError, store_errors
from rolloutd.buffer.store.keys import Keys
from rolloutd.buffer.store.lease import RunLease
from rolloutd.buffer.store.payloads import Payloads, uncopied
from rolloutd.buffer.store.reader import Reader
from rolloutd.config import Config
from rolloutd.errors import SetupError

log = logging.getLogger(__name__)

_FULL_AT = 0.9  # Of maxmemory. The rest is for the tokens that are on their way.
_LARGE_COMMIT = 2_000  # Groups. Describing more would hold up the event loop.
_GROUPS_AN_ARGUMENT = 200

_encode, _pack = msgspec.json.encode, msgspec.msgpack.encode
_decode_group = msgspec.json.Decoder(GroupRecord).decode


class Store:
    def __init__(self, redis: Redis, config: Config) -> None:
        self._redis = redis
        self._config = config
        self._keys = Keys(config.run)
        self._sequence = 0
        self._committed_run = b""
        self.lease = RunLease(redis, config)
        self.payloads = Payloads(redis, self._keys, self.lease)
        self.reader = Reader(redis, self._keys)
        self.full = False

    async def load(self) -> Ledger:
        """Reads the run's records. Hold the lease, so that they stand still."""
        keys, redis = self._keys, self._redis
        with store_errors():
            sequence, stored = await redis.mget(keys.sequence, keys.run)
            run = self._decode_run(stored)
            groups = {key: value async for key, value in redis.hscan_iter(keys.groups, count=1000)}
            batches = await redis.hvals(keys.batches)
            receipts: Any = await redis.hgetall(keys.receipts)
        self._sequence, self._committed_run = int(sequence or 0), b""
        await self.payloads.tidy()
        await self.check()
        return await asyncio.to_thread(
            Ledger,
            self._config,
            run,
            map(_decode_group, groups.values()),
            (msgspec.json.decode(batch, type=BatchRecord) for batch in batches),
            {key.decode(): msgspec.json.decode(r, type=Receipt) for key, r in receipts.items()},
        )

    def _decode_run(self, stored: bytes | str | None) -> RunRecord:
        if stored is None:
            released = MEMORY_PARTS if self._config.inference.start_released else ()
            return RunRecord(Weights.new(0, self._config.model), released=released)
        if (version := msgspec.json.decode(stored)["format_version"]) > FORMAT_VERSION:
            raise SetupError(
                f"Redis holds the run '{self._config.run}' in format {version}, but this release "
                f"of rolloutd reads up to format {FORMAT_VERSION}"
            )
        return msgspec.json.decode(stored, type=RunRecord)

    async def check(self) -> None:
        """Sets `full`, and notices if Redis has come back without its last commits."""
        committed = self._sequence
        with store_errors():
            stored = int(await self._redis.get(self._keys.sequence) or 0)
            memory = await self._redis.info("memory")
        if stored < committed:
            raise StoreError(f"Redis has lost commits after number {stored}")
        used = memory["used_memory"] - memory.get("mem_not_counted_for_evict", 0)
        self._set_full(0 < _FULL_AT * memory.get("maxmemory", 0) < used)

    async def commit(self, ledger: Ledger, *, replicate: bool = False) -> None:
        """Writes the ledger's changes atomically. `replicate` waits for a replica, if any."""
        changes, run = ledger.take_changes(), _encode(ledger.run)
        if not (changes.groups or changes.entries or run != self._committed_run):
            return
        keys = self._keys
        if len(changes.groups) > _LARGE_COMMIT:
            described = await asyncio.to_thread(self._describe, changes)
        else:
            described = self._describe(changes)
        script = (
            *(scripts.COMMIT, 6, keys.owner, keys.sequence, keys.run, keys.groups),
            *(keys.trash, keys.staged, self.lease.token, self._sequence + 1, run, *described),
        )
        with store_errors():
            outcome = (await self._write(changes, script)).decode()
        if outcome != "ok":
            raise StoreError(f"commit refused: {outcome}")
        self._sequence, self._committed_run = self._sequence + 1, run
        if replicate:
            await self.lease.wait_for_replica()

    async def _write(self, changes: Changes, script: tuple[Any, ...]) -> Any:
        """Payloads go beside the script and not through it, since Lua would copy them."""
        if not changes.payloads:
            return await self._redis.eval(*script)
        try:
            async with self._redis.pipeline(transaction=True) as pipe:
                for group_id, payloads in changes.payloads.items():
                    pipe.hset(self._keys.payload(group_id), mapping=uncopied(payloads))
                pipe.eval(*script)
                return (await pipe.execute())[-1]
        except OutOfMemoryError:  # Redis has refused the whole transaction.
            self._set_full(True)
        async with self._redis.pipeline(transaction=False) as pipe:
            for group_id, payloads in changes.payloads.items():
                for name, payload in payloads.items():
                    pipe.eval(scripts.OVERDRAW, 1, self._keys.payload(group_id), name, payload)
            await pipe.execute()
        return await self._redis.eval(*script)

    def _set_full(self, full: bool) -> None:
        if full != self.full:
            state = "is full, so production holds back" if full else "has room again"
            log.warning("Redis %s", state)
        self.full = full

    def _describe(self, changes: Changes) -> list[memoryview]:
        """The groups go in parts, as Redis takes no argument over 512 MB."""
        entries = [
            {"key": self._keys.prefix + name, "field": field}
            | ({"record": _encode(record).decode()} if record else {})
            for (name, field), record in changes.entries.items()
        ]
        head = {"entries": entries, "keep": self.payloads.pinned}
        described = [_pack(head | ({"adopted": changes.adopted} if changes.adopted else {}))]
        groups = (self._describe_group(changes, group_id) for group_id in changes.groups)
        while part := list(islice(groups, _GROUPS_AN_ARGUMENT)):
            described.append(_pack(part))
        return [memoryview(part) for part in described]

    def _describe_group(self, changes: Changes, group_id: int) -> dict[str, Any]:
        keys, (old, new) = self._keys, changes.groups[group_id]
        written = list(changes.payloads.get(group_id, ()))
        entry: dict[str, Any] = {"id": str(group_id), "payloads": keys.payload(group_id)}
        entry["written"], entry["unused"] = written, ()
        if old:
            entry["from"] = keys.status(old.task_name, old.status)
        if new:
            entry["to"] = keys.status(new.task_name, new.status)
            entry["record"] = _encode(new).decode()
        if new or self.payloads.pinned:  # Otherwise the whole key goes.
            entry["unused"] = _unused(old, new, written)
        return entry


def _unused(
    old: GroupRecord | None, new: GroupRecord | None, written: list[str]
) -> Collection[str]:
    if old and new and (old.prompt, old.rollouts) == (new.prompt, new.rollouts):
        return written
    return {*written, *(old.payloads if old else ())} - (new.payloads if new else set())
