"""The trainer's controls: start, update weights, pause and continue."""

import logging
import secrets
from collections.abc import Callable

from rolloutd.buffer import waiting
from rolloutd.buffer.fleet import serves
from rolloutd.buffer.rules import changes, lifecycle, overrides, steps
from rolloutd.buffer.rules.records import Weights
from rolloutd.buffer.rules.status import Status
from rolloutd.buffer.scheduler import Scheduler
from rolloutd.config.steering import ConfigPatch
from rolloutd.errors import Conflict, InvalidRequest, Stalled, WeightsRejected
from rolloutd.tasks import Turns
from rolloutd.v1.buffer_pb2 import WeightsResult
from rolloutd.v1.worker_pb2 import WorkerClaim

log = logging.getLogger(__name__)


class Control:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._mailbox = scheduler.mailbox
        self._ledger = scheduler.ledger
        self._fleet = scheduler.fleet
        self._timeout_s = scheduler.ledger.config.production.stall_timeout_s
        self.turns = Turns()

    async def start(self, model_step: int, path: str, fresh: bool) -> WeightsResult:
        if model_step < 0:
            raise InvalidRequest(f"model_step must be at least 0, not {model_step}")
        if model_step > 0 and not path:
            raise InvalidRequest(f"model_step {model_step} needs the path of its weights")
        weights = Weights.new(model_step, path or self._ledger.config.model)

        def commit() -> None:
            self.cut_off("the run was restarted by a call to start")
            steps.start(self._ledger, weights, self._scheduler.clock(), fresh=fresh)
            changes.review(self._ledger)

        move = self.load if path else self.rewind  # A path that the trainer gives must be tried.
        return await self.turns.take(lambda: move(weights, commit))

    async def update_weights(self, model_step: int, path: str) -> WeightsResult:
        if not path:
            raise InvalidRequest("path must name a Hugging Face checkpoint")

        async def update() -> WeightsResult:
            weights = await self._mailbox.apply(
                lambda: steps.weights_for_update(self._ledger.run, model_step, path)
            )

            def commit() -> None:
                self._ledger.run.weights = weights

            return await self.load(weights, commit)

        return await self.turns.take(update)

    async def pause(self) -> None:
        def begin() -> None:
            run = self._ledger.run
            if not run.paused:
                up = [w for w in self._fleet.workers if w.instance and w.status.state != "loading"]
                run.paused, run.paused_instances = True, tuple(w.instance for w in up)

        async def pause() -> None:
            await self._mailbox.apply(begin)
            idle = await self._mailbox.until(
                lambda: not self._ledger.total(Status.RUNNING), self._timeout_s
            )
            if not idle:
                raise Stalled(f"groups were still running {self._timeout_s:g} s into the pause")

        await self.turns.take(pause)

    async def continue_(self, model_step: int | None) -> None:
        def end() -> None:
            run = self._ledger.run
            is_repeat = not run.paused and model_step == run.weights.model_step
            if model_step is not None and not is_repeat:
                steps.check_model_step(run, model_step)
                if not run.paused and self._fleet.workers:
                    raise Conflict(
                        "call pause_produce before loading the engines: without it, nobody knows "
                        "which weights made a token"
                    )
                path = run.weights.path if model_step == run.weights.model_step else ""
                run.weights = Weights.new(model_step, path, run.paused_instances)
            run.paused, run.paused_instances = False, ()

        await self.turns.take(lambda: self._mailbox.apply(end))

    async def accept_changes(self) -> None:
        ledger = self._ledger

        def accept() -> None:
            stored = {name: task.fingerprint for name, task in ledger.run.tasks.items()}
            changes.check_tokenizer(ledger, stored, "the run's")
            if ledger.changed:
                self._fleet.void_leases()
                for group in ledger.running():
                    lifecycle.release(ledger, group, self._scheduler.clock())
                changes.accept(ledger)

        await self.turns.take(lambda: self._mailbox.apply(accept))

    def cut_off(self, reason: str) -> None:
        """Voids all leases and ends all waiting calls. Use it inside a tick, before a rewind."""
        self._fleet.void_leases()
        self._scheduler.end_calls(Conflict(reason))

    async def steer(self, patch: ConfigPatch) -> None:
        ledger = self._ledger

        def change() -> None:
            overrides.add(ledger.file_config, ledger.run, patch.settings(ledger.config))
            ledger.reconfigure()

        await self._mailbox.apply(change)
        log.info("the config was changed: %s", patch.model_dump_json(exclude_unset=True))

    async def rewind(self, weights: Weights, commit: Callable[[], object]) -> WeightsResult:
        """Like `load`, but it waits for no worker to come up. Each loads before it gets work."""
        if weights.path and any(worker.instance for worker in self._fleet.workers):
            return await self.load(weights, commit)
        await self._mailbox.apply(commit)
        return WeightsResult(version=weights.version)

    async def load(self, weights: Weights, commit: Callable[[], object]) -> WeightsResult:
        """Orders every worker to load. Commits when one confirms, then waits for the rest."""
        scheduler, order_id = self._scheduler, secrets.token_hex(4)

        def confirmed() -> list[str]:
            return [w.status.name for w in self._fleet.workers if serves(w, weights.version)]

        def may_yet_confirm(worker: WorkerClaim) -> bool:
            answered = serves(worker, weights.version) or worker.failed_order_id == order_id
            return bool(worker.instance) and not answered

        def all_answered() -> bool:
            return not any(map(may_yet_confirm, self._fleet.workers))

        def decided() -> bool:
            refused = any(worker.failed_order_id == order_id for worker in self._fleet.workers)
            return bool(confirmed()) or (refused and all_answered())

        def begin() -> None:
            scheduler.order_id = order_id
            scheduler.loading = None if weights == self._ledger.run.weights else weights

        def commit_if_confirmed() -> object:
            if not confirmed():
                raise WeightsRejected(
                    f"no worker loaded {weights.path} ({waiting.describe(self._fleet.workers)})"
                )
            scheduler.loading = None
            return commit()

        def end() -> None:
            scheduler.order_id, scheduler.loading = "", None

        await self._mailbox.apply(begin)
        try:
            await self._mailbox.until(decided, self._timeout_s)
            await self._mailbox.apply(commit_if_confirmed)
            await self._mailbox.until(all_answered, self._timeout_s)
            log.info("weights %s from %s are serving", weights.version, weights.path)
            return WeightsResult(
                version=weights.version,
                confirmed_workers=confirmed(),
                failed_workers={
                    worker.status.name: worker.status.error or f"it is {worker.status.state}"
                    for worker in self._fleet.workers
                    if not serves(worker, weights.version)
                },
            )
        finally:
            await self._mailbox.apply(end)
