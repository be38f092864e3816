"""Converts what earlier releases stored, as a run or a checkpoint is opened.

The rest of the buffer sees only today's form. A field, column or file that older data merely lacks
needs nothing here, as it reads as its default.

Each conversion tells from the data itself whether it is needed, and changes Redis only in ordinary
commits. So the next process goes on wherever one has died.
"""

import asyncio

from msgspec.structs import replace

from rolloutd.buffer.checkpoints.manifest import Manifest
from rolloutd.buffer.old_formats import digests, groups, journals
from rolloutd.buffer.state.branches import FIRST, branch_of
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import BatchRecord
from rolloutd.buffer.store.store import Store
from rolloutd.v1.buffer_pb2 import BatchStats


async def convert_run(store: Store, ledger: Ledger) -> None:
    """Call it before the first tick, once the ledger has the config's fingerprints."""
    run = ledger.run
    await groups.convert(store, ledger)
    await asyncio.to_thread(digests.rename, run, ledger)
    # Release 0.2.0 wrote format 2 around the journals and batches of 0.1.0, and named no branches.
    if branch_of(run.branches, 1) == FIRST:
        await journals.convert_stored(store, ledger)
        for batch in await _history(store, ledger, run.train_step):
            if batch.drawn is None:
                ledger.put_history(_with_drawn(batch))
        for batch in [batch for batch in ledger.batches.values() if batch.drawn is None]:
            ledger.put_batch(_with_drawn(batch))


async def convert_manifest(manifest: Manifest, store: Store, ledger: Ledger) -> None:
    """Changes it in memory only. Its rollouts go through `journals.convert` as they are read."""
    if manifest.history is None:  # Release 0.1.0 saved none, so the run keeps its own.
        manifest.history = await _history(store, ledger, manifest.train_step)
    manifest.history = list(map(_with_drawn, manifest.history))
    manifest.batches = list(map(_with_drawn, manifest.batches))
    await asyncio.to_thread(digests.rename, manifest.run, ledger)


async def _history(store: Store, ledger: Ledger, last_step: int) -> list[BatchRecord]:
    steps = range(1, last_step + 1)[-ledger.config.production.history_steps :]
    return await store.reader.history(steps)


def _with_drawn(batch: BatchRecord) -> BatchRecord:
    """Release 0.1.0 did not count which of a batch's groups came from a dataset."""
    if batch.drawn is not None:
        return batch
    sizes = BatchStats.FromString(batch.stats).task_batch_sizes
    return replace(batch, drawn={} if batch.prompts_digest else dict(sizes))
