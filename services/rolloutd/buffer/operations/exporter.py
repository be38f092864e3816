"""Writes delivered batches and rejected groups to files. They stay in Redis until that works."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from itertools import islice
from pathlib import Path

from rolloutd.buffer.loop.scheduler import Scheduler
from rolloutd.buffer.operations.export_folder import ExportFolder
from rolloutd.buffer.rules import delivery, rejected
from rolloutd.buffer.state.records import BatchRecord, GroupRecord
from rolloutd.buffer.writing.jobs import WriteExport
from rolloutd.buffer.writing.link import Link
from rolloutd.config.services import Export
from rolloutd.errors import Conflict, brief
from rolloutd.system.aio import finish_in_thread, run_together

log = logging.getLogger(__name__)

_REJECTED_A_FILE, _REJECTED_WAIT_S = 1_000, 30
_WRITE_S, _SLOWEST_BYTES_A_S = 600, 1 << 20
RETRY_S = 2

Rewinding = Callable[[], AbstractAsyncContextManager[None]]
"""Encloses a start or a resume. See `Exporter.rewinding`."""


class Exporter:
    """One write, or one rewind, uses the folder at a time."""

    def __init__(self, scheduler: Scheduler, settings: Export) -> None:
        self._scheduler = scheduler
        self._ledger = scheduler.ledger
        self._mailbox = scheduler.mailbox
        self._folder = ExportFolder(settings.dir / self._ledger.config.run, settings.format)
        self._link = Link(scheduler.store, self._ledger.config.run)
        self._turn = asyncio.Lock()
        self._rejected_in = self._ledger.run.next_step  # The step of the oldest unwritten group.

    async def run(self) -> None:
        try:
            await run_together(self._export_batches(), self._export_rejected())
        finally:
            await self._link.close()

    async def _export_batches(self) -> None:
        await self._try(self._link.start, "anything")  # The first batch should not wait for that.
        await self._try(self._follow, "the run's branch")
        while True:
            if await self._mailbox.until(self._unwritten, timeout=60):
                await self._try(self._write_batches, "the batches")

    async def _export_rejected(self) -> None:
        """Writes after each batch, when a request for one has failed, and every half minute."""
        ledger = self._ledger

        def is_time() -> bool:
            if not ledger.unexported_count:
                self._rejected_in = ledger.run.next_step
            is_idle = not (ledger.run.requested or ledger.strategy.runs_ahead)
            has_cause = is_idle or ledger.run.next_step != self._rejected_in
            return ledger.unexported_count >= (1 if has_cause else _REJECTED_A_FILE)

        while True:
            await self._mailbox.until(is_time, _REJECTED_WAIT_S)
            if ledger.unexported_count:
                await self._try(self._write_rejected, "the rejected groups")

    @asynccontextmanager
    async def rewinding(self) -> AsyncIterator[None]:
        """Writes what a start or a resume would discard, and afterwards follows the new branch."""
        async with self._turn:
            try:
                await self._write_batches()
                await self._write_rejected()
            except OSError as error:
                raise Conflict(
                    f"going back would lose groups that cannot be written to {self._folder.root}: "
                    f"{brief(error)}. Mend that, or take export out of the config."
                ) from error
            yield
            self._rejected_in = self._ledger.run.next_step
        await self._try(self._follow, "the run's branch")

    async def _try(self, write: Callable[[], Awaitable[object]], what: str) -> None:
        try:
            async with self._turn:
                await write()
        except OSError as error:
            log.error("cannot export %s: %s", what, brief(error))
            await asyncio.sleep(RETRY_S)

    def _unwritten(self) -> list[BatchRecord]:
        return [batch for _, batch in sorted(self._ledger.batches.items()) if not batch.exported]

    async def _follow(self) -> None:
        await finish_in_thread(self._folder.follow, self._ledger.run.branches)

    async def _write_batches(self) -> None:
        for batch in await self._mailbox.apply(self._unwritten):
            await self._follow()
            records = delivery.delivery_of(self._ledger, batch, replayed=False).groups
            path = await finish_in_thread(self._folder.batch_path, batch.train_step)
            await self._write(path, records, batch.train_step, batch.trainable_from)
            await self._mailbox.apply(partial(delivery.mark_exported, self._ledger, batch))

    async def _write_rejected(self) -> None:
        """Writes those that wait now. More may come all the while."""
        ledger = self._ledger
        for _ in range(0, ledger.unexported_count, _REJECTED_A_FILE):
            groups, step = await self._mailbox.apply(
                lambda: (list(islice(ledger.unexported(), _REJECTED_A_FILE)), ledger.run.next_step)
            )
            if not groups:
                return
            await self._follow()
            name = (self._rejected_in, groups[0].export_number)
            path = await finish_in_thread(self._folder.rejected_path, *name)
            await self._write(path, groups, step, {})
            await self._mailbox.apply(partial(rejected.mark_exported, ledger, groups))
            self._rejected_in = step

    async def _write(
        self, path: Path, groups: list[GroupRecord], step: int, trainable_from: dict[str, int]
    ) -> None:
        limit_s = _WRITE_S + sum(group.size for group in groups) / _SLOWEST_BYTES_A_S
        await self._link.write(WriteExport(str(path), groups, step, trainable_from), limit_s)
