"""Writes every delivered batch to a file. A batch stays in Redis until that has worked."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import pyarrow as pa

from rolloutd.buffer.loop.scheduler import Scheduler
from rolloutd.buffer.operations.reading import Serialize
from rolloutd.buffer.rules import delivery
from rolloutd.buffer.state.records import BatchRecord, GroupRecord
from rolloutd.buffer.store import codec
from rolloutd.buffer.store.connection import StoreError
from rolloutd.config.services import Export
from rolloutd.core.group import Group, read_group
from rolloutd.errors import brief
from rolloutd.formats.trajectories import open_trajectories
from rolloutd.system.aio import finish_in_thread, keep_cancellation
from rolloutd.v1 import rollout_pb2

log = logging.getLogger(__name__)

_PART_BYTES, _PART_GROUPS = 8 << 20, 500
RETRY_S = 2


async def export_batches(scheduler: Scheduler, settings: Export) -> None:
    ledger = scheduler.ledger

    def oldest() -> BatchRecord | None:
        waiting = [batch for batch in ledger.batches.values() if not batch.exported]
        return min(waiting, key=lambda batch: batch.train_step, default=None)

    while True:
        if batch := await scheduler.mailbox.until(oldest, timeout=60):
            with keep_cancellation():  # An error in closing the file would hide a cancellation.
                await _export(scheduler, batch, settings)


async def _export(scheduler: Scheduler, batch: BatchRecord, settings: Export) -> None:
    ledger = scheduler.ledger
    try:
        await _write(scheduler, batch, settings)
    except (OSError, pa.ArrowException, StoreError) as error:
        if ledger.batches.get(batch.train_step) is batch:  # A rewind takes its tokens.
            log.error("cannot export batch %d: %s", batch.train_step, brief(error))
            await asyncio.sleep(RETRY_S)
    else:
        await scheduler.mailbox.apply(partial(delivery.mark_exported, ledger, batch))


async def _write(scheduler: Scheduler, batch: BatchRecord, settings: Export) -> None:
    if scheduler.ledger.batches.get(batch.train_step) is not batch:
        return
    records = delivery.delivery_of(scheduler.ledger, batch, replayed=False).groups
    name, serialize = f"step-{batch.train_step:06}", partial(codec.as_delivered, batch)
    await write_groups(scheduler, settings, name, records, serialize)


async def write_groups(
    scheduler: Scheduler,
    settings: Export,
    name: str,
    records: Sequence[GroupRecord],
    serialize: Serialize,
) -> None:
    """Writes one file in the run's folder, whole or not at all. `name` has no suffix."""
    path = settings.dir / scheduler.ledger.config.run / f"{name}.{settings.format}"

    def read(pieces: list[bytes]) -> Group:
        return read_group(rollout_pb2.Group.FromString(b"".join(pieces)))

    await asyncio.to_thread(path.parent.mkdir, parents=True, exist_ok=True)
    with ExitStack() as stack:
        write = await finish_in_thread(stack.enter_context, open_trajectories(path))
        for part in codec.in_parts(records, _PART_BYTES, _PART_GROUPS):
            pairs = zip(part, await scheduler.store.payloads.read(part), strict=True)
            await finish_in_thread(write, (read(serialize(*p)) for p in pairs))
        await finish_in_thread(stack.close)
