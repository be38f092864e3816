"""One model server as its service uses it: it generates, is judged by that, and is reported."""

import asyncio
import math
import time
from collections.abc import Callable, Collection
from contextlib import closing

from rolloutd.config import Config
from rolloutd.core import limits
from rolloutd.core.columns import check_sampling_mask
from rolloutd.errors import SetupError
from rolloutd.inference.engines.base import (
    Chunk,
    Engine,
    EngineError,
    QueueFull,
    Refused,
    Request,
    ServerInfo,
    Stuck,
    Take,
)
from rolloutd.inference.interrupt import Interrupt
from rolloutd.inference.workers.adapter_loader import AdapterLoader
from rolloutd.inference.workers.admission import Admission
from rolloutd.inference.workers.copies import Copies
from rolloutd.inference.workers.footprint import Footprint
from rolloutd.inference.workers.gauges import Gauges
from rolloutd.inference.workers.health import Health
from rolloutd.inference.workers.in_flight import InFlight
from rolloutd.inference.workers.loader import Loader
from rolloutd.inference.workers.reconciler import Reconciler, WorkerState
from rolloutd.inference.workers.tensor_names import TensorNames
from rolloutd.inference.workers.trial import trial_request
from rolloutd.system.aio import run_together, wait_for_event
from rolloutd.v1 import worker_pb2

_PROBE_INTERVAL_S, _PROBE_INTERVAL_WHILE_DOWN_S = 1.0, 0.2
_RESTART_AFTER_FAILING_S = 60.0


class Worker:
    """Supervises one engine.

    It serves only a version that the server itself reports and whose logprobs have passed the
    check, and it passes on no token of another version. `server` has the weights loaded,
    `health` judges what it generates, and `admission` decides how many rollouts it takes.
    """

    def __init__(
        self,
        engine: Engine,
        config: Config,
        names: TensorNames,
        copies: Copies,
        trial_prompt: list[int],
        footprints: Collection[Footprint],
        on_change: Callable[[], None],
    ) -> None:
        settings = config.inference
        self.name = engine.name
        self.admission = Admission(footprints, settings.max_concurrency)
        self.probation = asyncio.Lock()  # Held by a group that is suspected of crashing servers.
        self.health = Health(
            self.name, settings.slow_worker_factor, self._try_out, self._on_health_change
        )
        self.engine = engine
        self._on_change = on_change
        self.in_flight = InFlight(engine, settings)
        kind_of_loader = AdapterLoader if settings.lora else Loader
        self.loader = kind_of_loader(engine, config, names, copies, on_change)
        self.server = Reconciler(
            engine,
            settings,
            self.loader,
            self.in_flight,
            on_change=on_change,
            on_probed=self._on_probed,
            on_loaded=self.health.try_soon,
        )
        self._trial_prompt = trial_prompt
        self._masked_tasks = [task.name for task in config.all_tasks if task.sampling.keep_mask]
        self._wake = asyncio.Event()
        self._gauges = Gauges(self.name, self.admission, self.in_flight)

    async def run(self) -> None:
        with closing(self.loader):
            await run_together(
                self.engine.run(), self.in_flight.run(), self._supervise(), self.health.run()
            )

    def follow(self, order: worker_pb2.WeightsOrder) -> None:
        if order != self.server.order:
            self.server.follow(order)
            self._wake.set()

    @property
    def state(self) -> WorkerState:
        return "failed" if self._is_set_aside else self.server.state

    @property
    def _is_set_aside(self) -> bool:
        """Only its health keeps the worker from serving."""
        return bool(self.health.fault) and self.server.state == "ready"

    def serves(self, version: str) -> bool:
        return self.server.version == version and self.state == "ready"

    def add_load(self, claim: worker_pb2.WorkerClaim) -> None:
        claim.capacity = self.admission.capacity
        claim.pace.CopyFrom(self.health.speedometer.current)
        self._gauges.describe(claim.status)

    def claim(self) -> worker_pb2.WorkerClaim:
        """Without the load, which changes all the time and is costly to measure."""
        claim = self.server.claim()
        claim.status.name, claim.status.host = self.name, self.engine.host
        if self._is_set_aside:
            claim.set_aside = True
            claim.status.state, claim.status.error = "failed", self.health.fault
        return claim

    async def generate(
        self, request: Request, version: str, take: Take, interrupt: Interrupt
    ) -> None:
        """Passes on no tokens that the server says were sampled by other weights than `version`."""

        def check(chunk: Chunk) -> None:
            if chunk.ids:
                _check_chunk(chunk, request, version)
                count(len(chunk.ids))
                self.health.note_tokens()
                self._gauges.count(request, chunk)
            take(chunk)

        sizes = len(request.input_ids), self.engine.chunk_tokens(request)
        try:
            with self.health.speedometer.watching(*sizes) as count:
                await self.in_flight.generate(request, check, interrupt)
        except EngineError as error:
            self._gauges.errors.inc()
            if isinstance(error, Stuck) and interrupt.is_set:  # The server was meant to be idle.
                self.server.note_stuck(error)
            self._wake.set()
            raise

    async def _supervise(self) -> None:
        while True:
            before = self.claim()
            await self.server.reconcile()
            if time.monotonic() - self.health.failing_since > _RESTART_AFTER_FAILING_S:
                self.health.failing_since = math.inf
                self.engine.restart()
            if self.claim() != before:
                self._on_change()
            interval_s = _PROBE_INTERVAL_S if self.server.instance else _PROBE_INTERVAL_WHILE_DOWN_S
            await wait_for_event(self._wake, interval_s)

    async def _try_out(self) -> bool:
        """Sends the trial request, unless the server has other things to do."""
        server = self.server
        version, tokens = server.version, list[int]()

        def is_free() -> bool:
            is_current = server.order.version == server.version == version
            return is_current and server.state == "ready"

        if not is_free():
            return False
        request = trial_request(self._trial_prompt)
        try:
            await self.generate(request, version, lambda one: tokens.extend(one.ids), Interrupt())
        except QueueFull:
            if not self.in_flight.count:
                raise
            return False  # It is full of this service's own requests.
        except EngineError:
            if is_free():
                raise
        if is_free() and not tokens:
            raise EngineError("the request ended with no tokens")
        return is_free()

    def _on_probed(self, info: ServerInfo) -> None:
        if self._masked_tasks and info.mask_obstacle:
            raise SetupError(
                f"task {self._masked_tasks[0]} sets sampling.keep_mask, but {self.name} "
                f"{info.mask_obstacle}"
            )
        self.admission.info = info

    def _on_health_change(self) -> None:
        if self.health.fault:
            self.in_flight.stop_all()  # Its rollouts move to other workers, with their tokens.
        self._on_change()


def _check_chunk(chunk: Chunk, request: Request, version: str) -> None:
    if chunk.versions - {version}:
        found = ", ".join(sorted(chunk.versions))
        raise EngineError(f"discarded a reply from weights {found}; expected {version}")
    if request.images and chunk.input_tokens not in (None, len(request.input_ids)):
        raise Refused(
            f"the engine made {chunk.input_tokens} tokens of a context with images, "
            f"and the model's processor makes {len(request.input_ids)}. Start it with "
            "the run's model, and no settings of its own for images."
        )
    if request.sampling.keep_mask:
        mask = chunk.mask
        if mask is None or len(mask) != len(chunk.ids) or not mask.lengths.all():
            raise EngineError("the reply lacks a sampling mask for some token")
        if mask.lengths.max() > limits.LIST_NUMBERS:
            raise EngineError(f"a sampling mask has over {limits.LIST_NUMBERS} ids; lower top_k")
        try:
            check_sampling_mask(mask, chunk.ids)
        except ValueError as error:
            raise EngineError(f"the reply is unsound: {error}") from None
