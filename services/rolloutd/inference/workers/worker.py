"""One model server: is it there, and does it hold the weights that the buffer ordered?

A worker compares the order with what the server itself reports, and loads until they agree. So a
restart, a late join and a failed update all take the same path.
"""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import closing

from rolloutd.config import Config
from rolloutd.core.weights_check import fault
from rolloutd.inference.engines.base import (
    MIXED,
    RELEASED,
    UNLABELLED,
    Chunk,
    Engine,
    EngineError,
    QueueFull,
    Refused,
    Request,
    ServerInfo,
    Stuck,
    Take,
    Unreachable,
)
from rolloutd.inference.interrupt import Interrupt
from rolloutd.inference.workers.adapter_loader import AdapterLoader
from rolloutd.inference.workers.admission import Admission
from rolloutd.inference.workers.footprint import Footprint
from rolloutd.inference.workers.gauges import Gauges
from rolloutd.inference.workers.health import Health
from rolloutd.inference.workers.in_flight import InFlight
from rolloutd.inference.workers.loader import Loader
from rolloutd.inference.workers.tenancy import Tenancy
from rolloutd.inference.workers.tensor_names import TensorNames
from rolloutd.inference.workers.trial import trial_request
from rolloutd.system.aio import run_together, wait_for_event
from rolloutd.v1 import buffer_pb2, worker_pb2

log = logging.getLogger(__name__)

_PROBE_INTERVAL_S = 1.0
_FIRST_RETRY_S, _LONGEST_RETRY_S = 1.0, 60.0
_RESTART_AFTER_S = 60.0  # Of failed probes, or of failed trials.


class Worker:
    """Supervises one engine.

    It serves only a version that the server itself reports and whose logprobs have passed the
    check, and it passes on no token of another version. Nothing is in flight while it loads.
    """

    def __init__(
        self,
        engine: Engine,
        config: Config,
        names: TensorNames,
        trial_prompt: list[int],
        footprints: Collection[Footprint],
        on_change: Callable[[], None],
    ) -> None:
        settings = config.inference
        self.name = engine.name
        self.host = engine.host
        self.info: ServerInfo | None = None  # From the last probe that was answered.
        self.instance = ""  # New whenever the server may have restarted. Empty while it is down.
        self.admission = Admission(footprints, settings.max_concurrency)
        self.probation = asyncio.Lock()  # Held by a group that is suspected of crashing servers.
        self.health = Health(
            self.name, settings.slow_worker_factor, self._try_out, self._on_health_change
        )
        self.error = ""
        self.tenancy = Tenancy(engine)
        self._engine = engine
        self._settings = settings
        self._on_change = on_change
        self._in_flight = InFlight(engine, settings)
        self._loader = (AdapterLoader if settings.lora else Loader)(
            engine, config, names, on_change
        )
        self._trial_prompt = trial_prompt
        self._order = worker_pb2.WeightsOrder()
        self._silent_since = math.inf
        self._scored_version, self._scores = "", list[float]()
        self._disagreement = ""  # Why those scores fail the order's check.
        self._stuck = False
        self._is_busy = False  # With an order.
        self._is_overdue = False  # An update has ended while waiting for it, and it still hangs.
        self._failed_order_id: str | None = None
        self._retry_at, self._retry_s = 0.0, _FIRST_RETRY_S
        self._wake = asyncio.Event()
        self._gauges = Gauges(self.name, self.admission, self._in_flight)

    async def run(self) -> None:
        with closing(self._loader):
            await run_together(
                self._engine.run(), self._in_flight.run(), self._supervise(), self.health.run()
            )

    def follow(self, order: worker_pb2.WeightsOrder) -> None:
        if order != self._order:
            if order.version != self._order.version:
                self._loader.tainted |= bool(self._disagreement)
            if self._order.awaited and order.order_id != self._order.order_id:
                self._is_overdue |= self._is_busy
                self._loader.withdraw()
            self._order = order
            self._compare_scores()
            self._wake.set()

    @property
    def version(self) -> str:
        return self.info.version if self.info and self.instance and not self._loader.tainted else ""

    @property
    def needs_all_weights(self) -> bool:
        """What it holds is no base for an update of only some tensors."""
        label = self.info.version if self.info else ""
        return self._loader.tainted or bool(self._disagreement) or label in (RELEASED, MIXED)

    @property
    def in_flight(self) -> int:
        return self._in_flight.in_flight

    @property
    def cache_salt(self) -> str:
        """For a sequence that is new here. It changes with each load under `keep_cache`."""
        return self._loader.cache_salt

    @property
    def broadcast_obstacle(self) -> str:
        return self._loader.broadcast_obstacle(self.info) if self.info else ""

    @property
    def state(self) -> str:
        stage = self._stage
        return "failed" if stage == "ready" and self.health.fault else stage

    @property
    def _stage(self) -> str:
        """The state, leaving aside what the worker generates."""
        if not self.instance:
            return "failed" if self.info else "starting"
        if self._disagreement or self._is_overdue:
            return "failed"
        if not self._has_work:
            return (
                "loading" if self._loader.path else "released" if self._loader.released else "ready"
            )
        return (
            "failed" if self._stuck or self._order.order_id == self._failed_order_id else "loading"
        )

    def serves(self, version: str) -> bool:
        return self.version == version and self.state == "ready"

    def claim(self) -> worker_pb2.WorkerClaim:
        claim = self._steady_claim()
        claim.capacity = self.admission.capacity
        claim.pace.CopyFrom(self.health.speedometer.current)
        self._gauges.describe(claim.status)
        return claim

    def _steady_claim(self) -> worker_pb2.WorkerClaim:
        """Without the load, which changes all the time, and takes a visit to every request."""
        state = self.state
        is_set_aside = state != self._stage
        error = self.health.fault if is_set_aside else self._disagreement or self.error
        if self._is_overdue and self._loader.path:
            error = f"it is still loading {self._loader.path}, and updates no longer wait for it"
        elif self._is_overdue and not self._stuck:
            error = "it is still busy with an earlier update, and updates no longer wait for it"
        status = buffer_pb2.WorkerStatus(
            name=self.name,
            state=state,
            weights_version=self.version,
            error=error if state in ("starting", "failed") else "",
            host=self.host,
            instance="" if self._is_overdue else self.instance,  # So nobody counts on it.
            ranks=self._loader.ranks(self.info) if self.info else 0,
        )
        return worker_pb2.WorkerClaim(
            status=status,
            released=sorted(self._loader.released),
            can_release=bool(self.info and self.info.can_release),
            failed_order_id=self._failed_order_id or "",
            loading_path=self._loader.path,
            check_logprobs=self._scores if self._scored_version == self.version else (),
            disagrees=bool(self._disagreement),
            set_aside=is_set_aside,
        )

    async def check_buckets(self, buckets: Sequence[buffer_pb2.Bucket]) -> None:
        await asyncio.to_thread(self._loader.check_buckets, buckets, whole=self.needs_all_weights)

    async def generate(
        self, request: Request, version: str, take: Take, interrupt: Interrupt
    ) -> None:
        """Passes on only tokens that the server says were sampled by `version`."""

        def check(chunk: Chunk) -> None:
            if chunk.ids:
                if chunk.versions != {version}:
                    found = ", ".join(sorted(chunk.versions))
                    raise EngineError(f"discarded a reply from weights {found}; expected {version}")
                if request.images and chunk.input_tokens not in (None, len(request.input_ids)):
                    raise Refused(
                        f"the engine made {chunk.input_tokens} tokens of a context with images, "
                        f"and the model's processor makes {len(request.input_ids)}. Start it with "
                        "the run's model, and no settings of its own for images."
                    )
                count(len(chunk.ids))
                self.health.note_tokens()
                self._gauges.count(request, chunk)
            take(chunk)

        sizes = len(request.input_ids), self._engine.chunk_tokens(request)
        try:
            with self.health.speedometer.watching(*sizes) as count:
                await self._in_flight.generate(request, check, interrupt)
        except EngineError as error:
            self._gauges.errors.inc()
            if isinstance(error, Stuck) and interrupt.is_set:  # The server was meant to be idle.
                self._stuck, self.error = True, str(error)
                self._on_change()
            self._wake.set()
            raise

    @property
    def _needs_weights(self) -> bool:
        """While its KV cache is released, an update is likely to come before any work does."""
        order = self._order
        has_room = "weights" not in order.released and (order.awaited or not order.released)
        return has_room and order.version not in ("", self.version)

    @property
    def _needs_scores(self) -> bool:
        """Scoring takes a KV cache, so with that released it waits."""
        order = self._order
        is_due = order.version == self.version != self._scored_version
        return bool(order.check.ids) and is_due and not self._loader.released

    @property
    def _has_work(self) -> bool:
        moves_memory = self._loader.released != set(self._order.released)
        is_behind = self._needs_weights or self._needs_scores or moves_memory
        return is_behind or self._stuck or self._is_overdue

    def _compare_scores(self) -> None:
        applies = self._order.version == self.version == self._scored_version
        self._disagreement = fault(self._scores, self._order.check) if applies else ""

    async def _supervise(self) -> None:
        while True:
            before = self._steady_claim()
            await self._probe()
            backing_off = (
                self._order.order_id == self._failed_order_id and time.monotonic() < self._retry_at
            )
            if self.instance and self._has_work and not backing_off:
                self._on_change()
                await self._carry_out(self._order)
            if self._disagreement:  # It may have begun to serve before it was outvoted.
                await self._in_flight.drain()
            if time.monotonic() - self.health.failing_since > _RESTART_AFTER_S:
                self.health.failing_since = math.inf
                self._engine.restart()
            if self._steady_claim() != before:
                self._on_change()
            await wait_for_event(self._wake, _PROBE_INTERVAL_S if self.instance else 0.2)

    async def _probe(self) -> None:
        asked_at = time.monotonic()
        try:
            info = await self._engine.probe()
            await self.tenancy.secure(info.version, self._order.version)
        except EngineError as error:
            await self._lose(error, asked_at)
            return
        lost_label = info.version == UNLABELLED and self.info and self.info.version != UNLABELLED
        if not self.instance or lost_label:
            self.instance, self._failed_order_id = secrets.token_hex(8), None
            self._is_overdue &= info.version != UNLABELLED
        if info.version == UNLABELLED:  # A server that has released its weights has a label.
            self._loader.released.clear()
        elif info.version == RELEASED and self.info is None and info.can_release:
            self._loader.released.update(("weights", "kv_cache"))  # By an earlier service.
        self.info = self.admission.info = info
        self._silent_since = math.inf
        self._compare_scores()

    async def _lose(self, error: EngineError, asked_at: float) -> None:
        if self.instance or not self.error:
            log.log(
                logging.WARNING if self.info else logging.INFO, "worker %s: %s", self.name, error
            )
        self.instance, self.error = "", str(error)
        self._on_change()
        self._silent_since = min(self._silent_since, asked_at)
        silent_s = time.monotonic() - self._silent_since
        if silent_s >= self._settings.abort_timeout_s:
            await self._in_flight.drain()  # Its rollouts move to other workers.
        if silent_s > _RESTART_AFTER_S:
            self._engine.restart()

    async def _carry_out(self, order: worker_pb2.WeightsOrder) -> None:
        self._is_busy, hangs = True, True
        try:
            async with self._loader.time_limit():
                await self._follow_order(order)
        except Unreachable as error:  # No refusal: it tries again once it is back.
            await self._lose(error, time.monotonic())
        except EngineError as error:
            log.warning("worker %s: %s", self.name, error)
            if hangs := isinstance(error, Stuck):
                self._stuck = True
                self._engine.restart()
            repeated = self._failed_order_id == order.order_id
            self._retry_s = min(2 * self._retry_s, _LONGEST_RETRY_S) if repeated else _FIRST_RETRY_S
            self._retry_at = time.monotonic() + self._retry_s
            self._failed_order_id, self.error = order.order_id, str(error)
        else:
            self._failed_order_id, hangs = None, False
        finally:
            self._loader.path, self._is_busy = "", False
            self._is_overdue &= hangs
            self._compare_scores()

    async def _follow_order(self, order: worker_pb2.WeightsOrder) -> None:
        await self._in_flight.drain()
        moves_memory = self._loader.released != set(order.released)
        if self._loader.keeps_cache and not (moves_memory or self._stuck or self.needs_all_weights):
            await self._engine.abort(None)  # An earlier service may have left requests behind.
        else:
            await self._engine.clear()
        self._stuck = False
        if moves_memory:
            await self._loader.move_memory(set(order.released))
            self.info = await self._engine.probe()
        if self._needs_weights and order is self._order:
            await self._loader.take_weights(
                order,
                self.instance,
                is_fresh=self.version == UNLABELLED,
                whole=self.needs_all_weights,
            )
            self.info = await self._engine.probe()
            self._loader.tainted, self._scored_version = False, ""
            if self.info.version != order.version:
                raise EngineError(f"it reports weights {self.info.version}, not {order.version}")
            self.health.try_soon()
        if self._needs_scores:
            version = self.version
            self._scores = await self._engine.score(self._order.check.ids)
            self._scored_version = version

    async def _try_out(self) -> bool:
        """Sends the trial request, unless the server has other things to do."""
        version, tokens = self.version, list[int]()

        def is_free() -> bool:
            return self._order.version == self.version == version and self._stage == "ready"

        if not is_free():
            return False
        try:
            request = trial_request(self._trial_prompt)
            await self.generate(
                request, version, lambda chunk: tokens.extend(chunk.ids), Interrupt()
            )
        except QueueFull:
            if not self.in_flight:
                raise
            return False  # It is full of this service's own requests.
        except EngineError:
            if is_free():
                raise
        if is_free() and not tokens:
            raise EngineError("the request ended with no tokens")
        return is_free()

    def _on_health_change(self) -> None:
        if self.health.fault:
            self._in_flight.stop_all()  # Its rollouts move to other workers, with their tokens.
        self._on_change()
