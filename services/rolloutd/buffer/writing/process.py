"""Takes jobs on standard input, reads their pieces from Redis, and writes the files."""

import asyncio
import os
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from rolloutd.buffer.rules.history import loss_of
from rolloutd.buffer.state.backlog import Ended, Entry
from rolloutd.buffer.state.lanes import Origin
from rolloutd.buffer.state.status import Status
from rolloutd.buffer.store import codec
from rolloutd.buffer.store.connection import StoreError, connect, store_errors
from rolloutd.buffer.store.keys import Keys
from rolloutd.buffer.store.pieces import Pieces
from rolloutd.buffer.writing.jobs import Connect, Job, Reply, WriteExport, WriteHistory
from rolloutd.core.group import read_group
from rolloutd.errors import Error, brief
from rolloutd.formats.trajectories import open_trajectories
from rolloutd.history import rows
from rolloutd.history.layout import Loss, Note
from rolloutd.history.store import Store
from rolloutd.history.writer import Writer

_PART_BYTES, _PART_GROUPS = 8 << 20, 500


class Process:
    def __init__(self, runner: asyncio.Runner, settings: Connect) -> None:
        self._await, self._lease, self._keys = runner.run, settings.lease, Keys(settings.run)
        self._open = AsyncExitStack()  # It keeps the connection until the process ends.
        connecting = self._open.enter_async_context(connect(settings.redis_url, settings.run))
        self._database = self._await(connecting)
        self._pieces = Pieces(self._database, self._keys)
        self._writer: Writer | None = None

    def export(self, job: WriteExport) -> Reply:
        with open_trajectories(Path(job.path)) as write:
            for part in codec.in_parts(job.groups, _PART_BYTES, _PART_GROUPS):
                write(
                    read_group(
                        codec.assemble(
                            one, pieces, job.train_step, job.trainable_from.get(one.task_name, 0)
                        )
                    )
                    for one, pieces in zip(part, self._await(self._pieces.read(part)), strict=True)
                )
            self._check_lease()
        return Reply()

    def keep(self, job: WriteHistory) -> Reply:
        writer, self._writer = self._writer, None  # After an error, it may have the files wrong.
        writer = writer or Writer(Store(job.location, self._check_lease), job.max_bytes)
        stored = filter(None, self._ask("HMGET", self._keys.backlog, *job.entries))
        entries = list(map(msgspec.json.Decoder(Entry).decode, stored))
        table, lost = self._read([(one.name, one.ended) for one in entries if one.ended])
        notes: list[Note] = [note for one in entries if (note := one.note or lost.get(one.name))]
        writer.add(table, notes)
        self._writer = writer
        return Reply(
            written=[entry.name for entry in entries],
            lost_rollouts=sum(loss.rollouts for loss in lost.values()),
            why_lost=next((loss.reason for loss in lost.values()), ""),
            growing_bytes=writer.growing_bytes,
        )

    def _read(self, named: Sequence[tuple[str, Ended]]) -> tuple[pa.Table, dict[str, Loss]]:
        """A group that cannot be read is lost alone, and holds up no other."""
        pieces = self._await(self._pieces.read([ended.group for _, ended in named]))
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

    def _check_lease(self) -> None:
        if self._ask("GET", self._keys.owner) != self._lease.encode():
            raise StoreError("this buffer no longer holds the run's lease")

    def _ask(self, *command: str) -> Any:
        async def ask() -> Any:
            with store_errors():
                return (await self._database.run([command]))[0]

        return self._await(ask())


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


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not pass for a reply.
    settings, process = msgspec.json.decode(sys.stdin.buffer.readline(), type=Connect), None
    runner, decode = asyncio.Runner(), msgspec.json.Decoder(Job).decode
    for job in map(decode, sys.stdin.buffer):
        try:
            process = process or Process(runner, settings)
            reply = process.keep(job) if isinstance(job, WriteHistory) else process.export(job)
        except (OSError, pa.ArrowException, Error) as error:
            reply = Reply(error=brief(error))
        replies.write(msgspec.json.encode(reply) + b"\n")
        replies.flush()
    os._exit(0)  # Nothing is left to write, and the connections need no goodbye.


if __name__ == "__main__":
    main()
