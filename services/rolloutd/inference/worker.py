"""One model server: is it there, and does it hold the weights that the buffer ordered?

A worker compares the order with what the server itself reports, and loads until they agree. So a
restart, a late join and a failed update all take the same path.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Sequence

from rolloutd.config.services import Inference
from rolloutd.errors import SetupError
from rolloutd.inference import metrics
from rolloutd.inference.engines import sglang_reservation
from rolloutd.inference.engines.base import (
    MIXED,
    RELEASED,
    UNLABELLED,
    Chunk,
    Engine,
    EngineError,
    Refused,
    Request,
    ServerInfo,
    Stuck,
    Take,
    Unreachable,
)
from rolloutd.inference.interrupt import Interrupt
from rolloutd.inference.tensor_names import NOT_SHARED, TensorNames
from rolloutd.inference.traffic import Traffic
from rolloutd.tasks import run_together, wait_for_event
from rolloutd.v1 import buffer_pb2, worker_pb2
from rolloutd.weights_check import fault

log = logging.getLogger(__name__)

_PROBE_INTERVAL_S = 1.0
_FIRST_RETRY_S, _LONGEST_RETRY_S = 1.0, 60.0
_RESTART_AFTER_S = 60.0  # Of failed probes.
_DEFAULT_MAX_CONCURRENCY = 512


class Worker:
    def __init__(
        self, engine: Engine, settings: Inference, names: TensorNames, on_change: Callable[[], None]
    ) -> None:
        self.name = engine.name
        self.host = engine.host
        self.info: ServerInfo | None = None  # From the last probe that was answered.
        self.sessions = 0  # Rollouts that are kept on this worker.
        self.last_tokens_at = 0.0
        self.error = ""
        self.in_use_since: float | None = None  # When another service was first found holding it.
        self._engine = engine
        self._names = names
        self._settings = settings
        self._on_change = on_change
        self._traffic = Traffic(engine, settings)
        self._order = worker_pb2.WeightsOrder()
        self._instance = ""  # Empty while the server cannot be reached.
        self._answered_at = 0.0
        self._tainted = False  # A load failed half-way, so the label means nothing.
        self._scored_version, self._scores = "", list[float]()
        self._disagreement = ""  # Why those scores fail the order's check.
        self._stuck = False
        self._loading_path = ""
        self._released: set[str] = set()
        self._broadcast_tried = ""  # The id of its order.
        self._failed_order_id: str | None = None
        self._retry_at, self._retry_s = 0.0, _FIRST_RETRY_S
        self._wake = asyncio.Event()
        self._tokens = metrics.TOKENS.labels(self.name)
        self._errors = metrics.ERRORS.labels(self.name)
        metrics.REQUESTS.labels(self.name).set_function(lambda: self._traffic.in_flight)

    async def run(self) -> None:
        await run_together(self._engine.run(), self._traffic.run(), self._supervise())

    def follow(self, order: worker_pb2.WeightsOrder) -> None:
        if order != self._order:
            if order.version != self._order.version:
                self._tainted |= bool(self._disagreement)
            self._order = order
            self._compare_scores()
            self._wake.set()

    @property
    def version(self) -> str:
        return self.info.version if self.info and self._instance and not self._tainted else ""

    @property
    def needs_all_weights(self) -> bool:
        """What it holds is no base for an update of only some tensors."""
        label = self.info.version if self.info else ""
        return self._tainted or bool(self._disagreement) or label in (RELEASED, MIXED)

    @property
    def state(self) -> str:
        if not self._instance:
            return "failed" if self.info else "starting"
        if self._disagreement:
            return "failed"
        if not self._has_work:
            return "loading" if self._loading_path else "released" if self._released else "ready"
        return (
            "failed" if self._stuck or self._order.order_id == self._failed_order_id else "loading"
        )

    @property
    def capacity(self) -> int:
        running = min(self.info.max_running if self.info else 1, _DEFAULT_MAX_CONCURRENCY)
        # A short queue keeps the server full while reports and new leases travel.
        return self._settings.max_concurrency or running + running // 8

    def serves(self, version: str) -> bool:
        return self.version == version and self.state == "ready"

    def claim(self) -> worker_pb2.WorkerClaim:
        state = self.state
        status = buffer_pb2.WorkerStatus(
            name=self.name,
            state=state,
            weights_version=self.version,
            error=(self._disagreement or self.error) if state in ("starting", "failed") else "",
            host=self.host,
            instance=self._instance,
            ranks=self.info.ranks if self.info else 0,
        )
        return worker_pb2.WorkerClaim(
            status=status,
            capacity=self.capacity,
            released=sorted(self._released),
            can_release=bool(self.info and self.info.can_release),
            failed_order_id=self._failed_order_id or "",
            loading_path=self._loading_path,
            check_logprobs=self._scores if self._scored_version == self.version else (),
            disagrees=bool(self._disagreement),
        )

    async def check_buckets(self, buckets: Sequence[buffer_pb2.Bucket]) -> None:
        await asyncio.to_thread(self._names.check_buckets, buckets, whole=self.needs_all_weights)

    async def generate(
        self, request: Request, version: str, take: Take, interrupt: Interrupt
    ) -> None:
        """Passes on only tokens that the server says were sampled by `version`."""

        def check(chunk: Chunk) -> None:
            if chunk.ids:
                if chunk.versions != {version}:
                    found = ", ".join(sorted(chunk.versions))
                    raise EngineError(f"discarded a reply from weights {found}; expected {version}")
                self.last_tokens_at = time.monotonic()
                self._tokens.inc(len(chunk.ids))
            take(chunk)

        try:
            await self._traffic.generate(request, check, interrupt)
        except EngineError as error:
            self._errors.inc()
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
        return bool(order.check.ids) and is_due and not self._released

    @property
    def _has_work(self) -> bool:
        moves_memory = self._released != set(self._order.released)
        return self._stuck or self._needs_weights or self._needs_scores or moves_memory

    def _compare_scores(self) -> None:
        applies = self._order.version == self.version == self._scored_version
        self._disagreement = fault(self._scores, self._order.check) if applies else ""

    async def _supervise(self) -> None:
        while True:
            before = self.claim()
            await self._probe()
            backing_off = (
                self._order.order_id == self._failed_order_id and time.monotonic() < self._retry_at
            )
            if self._instance and self._has_work and not backing_off:
                self._on_change()
                await self._carry_out(self._order)
            if self._disagreement:  # It may have begun to serve before it was outvoted.
                await self._traffic.drain()
            if self.claim() != before:
                self._on_change()
            await wait_for_event(self._wake, _PROBE_INTERVAL_S if self._instance else 0.2)

    async def _probe(self) -> None:
        try:
            info = await self._engine.probe()
            await self._reserve(info)
        except EngineError as error:
            await self._lose(error)
            return
        lost_label = info.version == UNLABELLED and self.info and self.info.version != UNLABELLED
        if not self._instance or lost_label:
            self._instance, self._failed_order_id = secrets.token_hex(8), None
        if info.version == UNLABELLED:  # A server that has released its weights has a label.
            self._released.clear()
        elif info.version == RELEASED and self.info is None and info.can_release:
            self._released.update(("weights", "kv_cache"))  # By an earlier service.
        self.info, self._answered_at = info, time.monotonic()
        self._compare_scores()

    async def _reserve(self, info: ServerInfo) -> None:
        """A server with this run's weights is the run's, whoever reserved it before a crash."""
        if await self._engine.reserve(by_force=info.version == self._order.version):
            return
        self.in_use_since = self.in_use_since or time.monotonic()
        run = info.version.partition(".")[2].rpartition("-")[0]
        trouble = f"the run '{run}' is using it" if run else "another run is using it"
        if time.monotonic() - self.in_use_since > 1.5 * sglang_reservation.LAPSE_S:
            raise SetupError(
                f"cannot attach to {self.name}: {trouble}. Stop that run's inference service, or "
                "take the server out of inference.urls."
            )
        raise Refused(trouble)

    async def _lose(self, error: EngineError) -> None:
        if self._instance or not self.error:
            log.log(
                logging.WARNING if self.info else logging.INFO, "worker %s: %s", self.name, error
            )
        self._instance, self.error = "", str(error)
        self._on_change()
        silent_s = time.monotonic() - self._answered_at
        if silent_s > self._settings.abort_timeout_s:
            await self._traffic.drain()  # Its rollouts move to other workers.
        if silent_s > _RESTART_AFTER_S:
            self._engine.restart()

    async def _carry_out(self, order: worker_pb2.WeightsOrder) -> None:
        try:
            await self._traffic.drain()
            await self._engine.clear()
            self._stuck = False
            await self._move_memory(set(order.released))
            if self._needs_weights and order is self._order:
                with metrics.LOAD_SECONDS.labels(self.name).time():
                    await self._take_weights(order)
            if self._needs_scores:
                version = self.version
                self._scores = await self._engine.score(self._order.check.ids)
                self._scored_version = version
        except Unreachable as error:  # No refusal: it tries again once it is back.
            await self._lose(error)
        except EngineError as error:
            log.warning("worker %s: %s", self.name, error)
            if isinstance(error, Stuck):
                self._stuck = True
                self._engine.restart()
            repeated = self._failed_order_id == order.order_id
            self._retry_s = min(2 * self._retry_s, _LONGEST_RETRY_S) if repeated else _FIRST_RETRY_S
            self._retry_at = time.monotonic() + self._retry_s
            self._failed_order_id, self.error = order.order_id, str(error)
        else:
            self._failed_order_id = None
        finally:
            self._loading_path = ""
            self._compare_scores()

    async def _move_memory(self, released: set[str]) -> None:
        if more := released - self._released:
            await self._engine.release(more)
            self._released |= more
            self.info = await self._engine.probe()
        if back := self._released - released:
            await self._engine.restore(back)
            self._released -= back

    async def _take_weights(self, order: worker_pb2.WeightsOrder) -> None:
        if self.version == UNLABELLED and order.path == self._engine.initial_weights != "":
            # Loading again would double the start-up, and quantized models cannot be loaded twice.
            await self._engine.relabel(order.version)
        elif order.path:
            await self._load(order.path, order.version)
        elif (
            self._instance in order.broadcast.first_ranks
            and self._broadcast_tried != order.order_id
        ):
            self._broadcast_tried, self._tainted = order.order_id, True
            first_rank = order.broadcast.first_ranks[self._instance]
            await self._engine.receive(order.broadcast, first_rank, order.version)
        elif self._instance in order.relabel_instances:
            await self._engine.relabel(order.version)
        else:
            raise Refused(
                f"it missed weights {order.version}, which have no path, so it waits for the next "
                "update"
            )
        self.info = await self._engine.probe()
        self._tainted, self._scored_version = False, ""
        if self.info.version != order.version:
            raise EngineError(f"it reports weights {self.info.version}, not {order.version}")

    async def _load(self, path: str, version: str) -> None:
        self._loading_path = path
        self._on_change()
        seen = await asyncio.to_thread(
            self._names.check_folder,
            path,
            whole=self.needs_all_weights,
            must_see=self._engine.sees_our_files,
        )
        try:
            await self._engine.load(path, version)
        except Refused as refusal:
            raise Refused(f"{refusal}{'' if seen else f' {NOT_SHARED}'}") from None
        except EngineError:
            self._tainted = True
            raise
