"""One run's records in Redis: loading them, and committing each step."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from itertools import islice
from typing import Any

import msgspec

from rolloutd.buffer.state.backlog import Entry
from rolloutd.buffer.state.ledger import Commit, Ledger
from rolloutd.buffer.state.prompt_table import PromptTable, Staged, read_tables
from rolloutd.buffer.state.records import (
    FORMAT_VERSION,
    MEMORY_PARTS,
    BatchRecord,
    EvalRecord,
    GroupRecord,
    Receipt,
    RunRecord,
    Weights,
)
from rolloutd.buffer.store import scripts
from rolloutd.buffer.store.connection import Database, StoreError, store_errors
from rolloutd.buffer.store.keys import Keys
from rolloutd.buffer.store.lease import RunLease
from rolloutd.buffer.store.pieces import Pieces
from rolloutd.buffer.store.reader import Reader
from rolloutd.buffer.store.staged_prompts import staged_prompts
from rolloutd.config import Config
from rolloutd.errors import SetupError

log = logging.getLogger(__name__)

_FULL_AT = 0.9  # A share of maxmemory. The rest is left for the groups that are still running.
_LARGE_COMMIT = 2_000  # A commit of more groups is encoded in a thread, off the event loop.
_GROUPS_AN_ARGUMENT = 200

_encode, _pack = msgspec.json.encode, msgspec.msgpack.encode
_decode_group = msgspec.json.Decoder(GroupRecord).decode


class Store:
    """The only writer of a run's records in Redis.

    - A commit is one script, which checks the lease's token and the commit's number. So it is
      atomic, safe to repeat, and refused for a process that has lost the lease.
    - The pieces that the ledger has staged are in Redis before the commit that names them.
    - After a `StoreError` nobody knows whether the last commit holds. The caller throws its ledger
      away, and calls `load` under a new lease.
    """

    def __init__(self, database: Database, config: Config) -> None:
        self.database = database
        self._redis = redis = database.records
        self._config = config
        self._keys = Keys(config.run)
        self._sequence = 0
        self._committed_run = b""
        self.lease = RunLease(database, config)
        self.pieces = Pieces(database, self._keys)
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
            evaluations = await redis.hvals(keys.evaluations)
            backlog = {key: one async for key, one in redis.hscan_iter(keys.backlog, count=1000)}
            prompts = {k.decode(): v async for k, v in redis.hscan_iter(keys.prompts, count=1000)}
        self._sequence, self._committed_run = int(sequence or 0), b""
        await self.check()
        return await asyncio.to_thread(
            Ledger,
            self._config,
            run,
            map(_decode_group, groups.values()),
            (msgspec.json.decode(batch, type=BatchRecord) for batch in batches),
            {key.decode(): msgspec.json.decode(r, type=Receipt) for key, r in receipts.items()},
            (msgspec.json.decode(result, type=EvalRecord) for result in evaluations),
            await asyncio.to_thread(read_tables, prompts.items()),
            (msgspec.json.decode(entry, type=Entry) for entry in backlog.values()),
        )

    def _decode_run(self, stored: bytes | str | None) -> RunRecord:
        if stored is None:
            released = MEMORY_PARTS if self._config.inference.start_released else ()
            weights = Weights.new(self._config.run, 0, self._config.model)
            return RunRecord(weights, released=released)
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
            full = await self.database.is_full(_FULL_AT)
        if stored < committed:
            raise StoreError(f"Redis has lost commits after number {stored}")
        if full != self.full:
            state = "is full, so production holds back" if full else "has room again"
            log.warning("Redis %s", state)
        self.full = full

    def staging(self, tables: Mapping[str, PromptTable]) -> AbstractAsyncContextManager[Staged]:
        """Writes a checkpoint's prompt tables, for a commit in the block to swap in."""
        return staged_prompts(self._redis, self._keys, tables)

    async def commit(self, ledger: Ledger, *, replicate: bool = False) -> Commit:
        """Writes the ledger's changes atomically. `replicate` waits for a replica, if any.

        The first commit after `load` always waits, as the last leader may have died in its wait.
        """
        changes, run = ledger.take_commit(), _encode(ledger.run)
        has_news = changes.groups or changes.entries or changes.unwritten or changes.prompts
        if not has_news and run == self._committed_run:
            return changes
        replicate |= not self._committed_run
        if len(changes.groups) > _LARGE_COMMIT:
            arguments = await asyncio.to_thread(self._describe, changes)
        else:
            arguments = self._describe(changes)
        if changes.pieces:
            await self.pieces.write(changes.pieces)
        own = self._keys
        keys = own.owner, own.sequence, own.run, own.groups, f"{own.prefix}never"
        fence = self.lease.token, self._sequence + 1
        with store_errors():
            outcome = await self._redis.eval(scripts.COMMIT, 5, *keys, *fence, run, *arguments)
        if outcome != b"ok":
            raise StoreError(f"commit refused: {outcome.decode()}")
        self._sequence, self._committed_run = self._sequence + 1, run
        if replicate:
            await self.wait_for_replica()
        return changes

    async def wait_for_replica(self) -> None:
        await self.lease.confirm(self._sequence)

    def _describe(self, changes: Commit) -> list[bytes]:
        """The groups go in parts, as Redis takes no argument over 512 MB."""
        unwritten = {("backlog", name): entry for name, entry in changes.unwritten.items()}
        head: dict[str, Any] = {
            "entries": [
                {"key": self._keys.prefix + name, "field": field}
                | ({"record": _encode(record).decode()} if record else {})
                for (name, field), record in (changes.entries | unwritten).items()
            ]
        }
        if new := changes.prompts:
            head["prompts"] = {"key": self._keys.prompts, "staged": new.key, "fields": new.fields}
        groups = (self._describe_group(i, *pair) for i, pair in changes.groups.items())
        arguments = [_pack(head)]
        while part := list(islice(groups, _GROUPS_AN_ARGUMENT)):
            arguments.append(_pack(part))
        return arguments

    def _describe_group(
        self, group_id: int, old: GroupRecord | None, new: GroupRecord | None
    ) -> dict[str, str]:
        entry = {"id": str(group_id)}
        if old:
            entry["from"] = self._keys.status(old.task_name, old.status)
        if new:
            entry["to"] = self._keys.status(new.task_name, new.status)
            entry["record"] = _encode(new).decode()
        return entry
