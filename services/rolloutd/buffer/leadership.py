"""One process schedules a run at a time, under a lease in Redis. The others stand by."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from rolloutd.buffer import old_formats
from rolloutd.buffer.inputs import Inputs
from rolloutd.buffer.loop.agreement import fixed_check
from rolloutd.buffer.loop.scheduler import Scheduler
from rolloutd.buffer.operations.historian import Historian
from rolloutd.buffer.rules import config_drift, rewind
from rolloutd.buffer.run import Run
from rolloutd.buffer.store.connection import StoreError
from rolloutd.buffer.store.store import Store
from rolloutd.config import Config
from rolloutd.errors import Unavailable
from rolloutd.system.aio import keep_cancellation, run_together

log = logging.getLogger(__name__)

_RELEASE_TIMEOUT_S = 2


class Leadership:
    """Competes for the run's lease, and offers a `Run` for as long as this process holds it."""

    def __init__(self, config: Config, store: Store, inputs: Inputs) -> None:
        self.changed = asyncio.Event()
        self._config = config
        self._store = store
        self._inputs = inputs
        self._current: Run | None = None
        self._historian: Historian | None = None  # It outlasts `_current` when the buffer stops.
        self._why_not = "the buffer is starting"

    @property
    def leading(self) -> bool:
        return self._current is not None

    @property
    def current_run(self) -> Run:
        if self._current is None:
            raise Unavailable(self._why_not)
        return self._current

    async def run(self) -> None:
        try:
            while True:
                with keep_cancellation():
                    self._stand_by(await self._try_to_lead())
                await asyncio.sleep(min(0.5, self._config.production.lease_s / 5))
        finally:
            if self._historian:
                await self._historian.finish()
            await self._release()

    async def _try_to_lead(self) -> str:
        """Returns why this process does not lead, or no longer does."""
        lease, check = self._store.lease, self._store.check  # A frozen shard slows the check.
        try:
            if await lease.acquire(alone=self._config.redis_url is None):
                await run_together(self._repeat(lease.renew), self._repeat(check), self._lead())
        except StoreError as error:
            if historian := self._historian:
                self._historian = None
                await historian.close()
            await self._store.database.reconnect()
            return str(error)
        return f"standing by: another buffer holds the run '{self._config.run}'"

    async def _lead(self) -> None:
        ledger, datasets = await self._store.load(), self._inputs.datasets
        await self._inputs.catch_up(ledger.run.reloaded_as)
        config, run = datasets.config, ledger.run
        config_drift.adopt(ledger, config, datasets.fingerprints, datasets.checksum)
        await old_formats.convert_run(self._store, ledger)
        rewind.name_first_branch(run)
        config_drift.follow_model(ledger)
        config_drift.review(ledger)
        if ledger.drift:
            log.warning("%s", ledger.drift)
        check = fixed_check(config, datasets.model)
        scheduler = Scheduler(self._store, ledger, datasets.sources, check=check)
        log.info(
            "scheduling the run '%s': next train_step %d, model_step %d from %s",
            *(self._config.run, run.next_step, run.weights.model_step),
            run.weights.path or "the trainer",
        )
        self._current = current = Run(scheduler, self._inputs)
        self._why_not = "the buffer has stopped scheduling this run"
        self.changed.set()
        try:
            jobs = [scheduler.run(), scheduler.sweeper.run(), current.evaluator.follow_schedule()]
            if exporter := current.exporter:
                jobs.append(exporter.run())
            if config.history:
                self._historian = current.historian
                jobs.append(self._historian.run())
            await run_together(*jobs)
        finally:
            self._current = None
            self.changed.set()

    async def _repeat(self, step: Callable[[], Awaitable[None]]) -> None:
        while True:
            await asyncio.sleep(self._config.production.lease_s / 5)
            await step()

    def _stand_by(self, reason: str) -> None:
        if reason != self._why_not:
            log.warning("%s", reason)
        self._why_not = reason

    async def _release(self) -> None:
        try:
            await asyncio.wait_for(self._store.lease.release(), _RELEASE_TIMEOUT_S)
        except (StoreError, TimeoutError) as error:
            log.warning("could not give up the run's lease, so it must run out: %r", error)
