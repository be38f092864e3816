"""What a writing process or its helper reads from Redis. This blocks."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import cache
from typing import Any

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from rolloutd.buffer.rules.history import loss_of
from rolloutd.buffer.state.backlog import Ended, Entry
from rolloutd.buffer.state.lanes import Origin
from rolloutd.buffer.state.records import GroupRecord
from rolloutd.buffer.state.status import Status
from rolloutd.buffer.store import codec
from rolloutd.buffer.store.connection import StoreError, connect, store_errors
from rolloutd.buffer.store.keys import Keys
from rolloutd.buffer.store.pieces import Pieces
from rolloutd.buffer.writing.jobs import Connect
from rolloutd.errors import brief
from rolloutd.history import rows
from rolloutd.history.layout import Loss
from rolloutd.history.writer import Plan, Prepared, prepare

Lost = dict[str, Loss]
"""By entry."""


class Source:
    def __init__(self, settings: Connect) -> None:
        self._await = asyncio.Runner().run
        self._lease, self._keys = settings.lease, Keys(settings.run)
        self._open = AsyncExitStack()  # It keeps the connection until the process ends.
        connecting = self._open.enter_async_context(connect(settings.redis_url, settings.run))
        self._database = self._await(connecting)
        self._pieces = Pieces(self._database, self._keys)

    def entries(self, names: Sequence[str]) -> list[Entry]:
        """Those that are committed."""
        stored = filter(None, self._ask("HMGET", self._keys.backlog, *names))
        return list(map(msgspec.json.Decoder(Entry).decode, stored))

    def pieces(self, groups: Sequence[GroupRecord]) -> list[dict[str, bytes]]:
        return self._await(self._pieces.read(groups))

    def check_lease(self) -> None:
        if self._ask("GET", self._keys.owner) != self._lease.encode():
            raise StoreError("this buffer no longer holds the run's lease")

    def table(self, entries: Sequence[Entry]) -> tuple[pa.Table, Lost]:
        """A group that cannot be read is lost alone, and holds up no other."""
        named = [(one.name, one.ended) for one in entries if one.ended]
        pieces = self.pieces([ended.group for _, ended in named])
        groups = [(*pair, own) for pair, own in zip(named, pieces, strict=True)]
        try:
            return rows.to_table([_stamped(*one) for one in groups]), {}
        except Exception:  # noqa: BLE001 - each is tried again, and its error is noted
            tables, lost = [rows.to_table([])], {}
        for name, ended, own in groups:
            try:
                tables.append(rows.to_table([_stamped(name, ended, own)]))
            except Exception as error:  # noqa: BLE001
                lost[name] = replace(loss_of([ended], brief(error)), entry=name, at=ended.at)
        return pa.concat_tables(tables), lost

    def _ask(self, *command: str) -> Any:
        async def ask() -> Any:
            with store_errors():
                return (await self._database.run([command]))[0]

        return self._await(ask())


source_of = cache(Source)


def prepare_part(settings: Connect, part: tuple[list[Entry], Plan]) -> tuple[Prepared, Lost]:
    """All the work that is done for each token. Any process may do it."""
    entries, plan = part
    table, lost = source_of(settings).table(entries)
    return prepare(table, plan), lost


def _stamped(name: str, ended: Ended, pieces: dict[str, bytes]) -> rows.Stamped:
    record, origin = ended.group, ended.group.origin
    if record.status is Status.ARCHIVED:
        record = replace(record, status=Status.COMPLETED)  # As the trainer got it.
    step = ended.train_step + (origin is Origin.EVAL)
    group = codec.assemble(record, pieces, step, ended.trainable_from)
    if record.status is Status.FAILED and not any(one.error for one in group.rollouts):
        for rollout in group.rollouts:
            rollout.error = record.error
    steps = ended.train_step, ended.model_step
    return rows.Stamp(
        name, ended.branch, *steps, ended.outcome, origin.name.lower(), ended.at
    ), group
