"""Whether one model server is there, and holds the weights that the buffer has ordered.

The reconciler compares the order with what the server itself reports, and loads until they agree.
So a restart, a late join and a failed update all take the same path.
"""

import logging
import math
import secrets
import time
from collections.abc import Callable
from typing import Literal

from rolloutd.config.services import Inference
from rolloutd.core.weights_check import fault
from rolloutd.errors import SetupError
from rolloutd.inference.engines.base import (
    MIXED,
    RELEASED,
    UNLABELLED,
    Engine,
    EngineError,
    Refused,
    ServerInfo,
    Stuck,
    Unreachable,
)
from rolloutd.inference.workers.in_flight import InFlight
from rolloutd.inference.workers.loader import Loader, folder_fault
from rolloutd.inference.workers.movement import Movement
from rolloutd.v1 import buffer_pb2, worker_pb2

log = logging.getLogger(__name__)

WorkerState = Literal["starting", "loading", "ready", "released", "failed"]

_FIRST_RETRY_S, _LONGEST_RETRY_S = 1.0, 60.0
_RESTART_AFTER_SILENT_S = 60.0


class Reconciler:
    """Brings one server in line with the buffer's order. Nothing is in flight while it loads."""

    def __init__(
        self,
        engine: Engine,
        settings: Inference,
        loader: Loader,
        in_flight: InFlight,
        *,
        on_change: Callable[[], None],
        on_probed: Callable[[ServerInfo], None],
        on_loaded: Callable[[], None],
    ) -> None:
        self.order = worker_pb2.WeightsOrder()
        self.info: ServerInfo | None = None  # From the last probe that was answered.
        self.instance = ""  # New whenever it may have restarted, and empty while it is down.
        self.error = ""  # The last failure of a probe, an order or an abort.
        self.in_use_since: float | None = None  # Since when another service has been holding it.
        self._engine = engine
        self._settings = settings
        self._loader = loader
        self._in_flight = in_flight
        self._on_change, self._on_probed, self._on_loaded = on_change, on_probed, on_loaded
        self._silent_since = math.inf
        self._scored_version, self._scores = "", list[float]()
        self._disagreement = ""  # Why the weights fail the order's check.
        self._movement = Movement()
        self._digests: dict[str, str] = {}  # Of the last load, by its version.
        self._stuck = False  # The server has hung, and must be cleared before it serves again.
        self._is_busy = False  # An order is being carried out.
        self._is_overdue = False  # An update ended without this worker, which still hangs.
        self._failed_order_id: str | None = None
        self._retry_at, self._retry_s = 0.0, _FIRST_RETRY_S

    async def reconcile(self) -> None:
        """Probes the server, and carries out whatever it lacks of the order."""
        await self._probe()
        backing_off = self._has_failed_order and time.monotonic() < self._retry_at
        if self.instance and self._has_work and not backing_off:
            self._on_change()
            await self._carry_out(self.order)
        if self._disagreement:  # The worker may have begun to serve before it was outvoted.
            await self._in_flight.drain()

    def note_stuck(self, error: Stuck) -> None:
        """A request has outlived its abort."""
        self._stuck, self.error = True, str(error)
        self._on_change()

    def follow(self, order: worker_pb2.WeightsOrder) -> None:
        """Takes an order that differs from the last."""
        if order.version != self.order.version:
            self._loader.tainted |= bool(self._disagreement)
        if self.order.awaited and order.order_id != self.order.order_id:
            self._is_overdue |= self._is_busy
            self._loader.withdraw()
        self.order = order
        self._compare_scores()

    @property
    def version(self) -> str:
        """The server's own label for its weights. Empty while that cannot be trusted."""
        return self.info.version if self.info and self.instance and not self._loader.tainted else ""

    @property
    def sound_version(self) -> str:
        """Like `version`, but also empty if the weights have failed their check."""
        return "" if self._disagreement else self.version

    @property
    def state(self) -> WorkerState:
        """The worker's state, leaving aside its health."""
        if not self.instance:
            return "failed" if self.info else "starting"
        if self._disagreement or self._is_overdue:
            return "failed"
        if self._has_work:
            return "failed" if self._stuck or self._has_failed_order else "loading"
        if self._loader.path:
            return "loading"
        return "released" if self._loader.released else "ready"

    def claim(self) -> worker_pb2.WorkerClaim:
        """What the buffer is told of the server's weights and memory."""
        state = self.state
        status = buffer_pb2.WorkerStatus(
            state=state,
            weights_version=self.version,
            error=self._trouble if state in ("starting", "failed") else "",
            instance="" if self._is_overdue else self.instance,  # So no update waits for it.
            ranks=self._loader.ranks(self.info) if self.info else 0,
        )
        is_scored = self._scored_version == self.version
        return worker_pb2.WorkerClaim(
            status=status,
            released=sorted(self._loader.released),
            can_release=bool(self.info and not self.info.release_obstacle),
            failed_order_id=self._failed_order_id or "",
            loading_path=self._loader.path,
            check_logprobs=self._scores if is_scored else (),
            digest=self._digests.get(self.version, ""),
            changed_from=self._movement.changed_from if is_scored else "",
            unchanged_from=self._movement.unchanged_from if is_scored else "",
            disagrees=bool(self._disagreement),
        )

    @property
    def _trouble(self) -> str:
        if self._is_overdue and self._loader.path:
            return f"it is still loading {self._loader.path}, and updates no longer wait for it"
        if self._is_overdue and not self._stuck:
            return "it is still busy with an earlier update, and updates no longer wait for it"
        return self._disagreement or self.error

    @property
    def _has_failed_order(self) -> bool:
        return self.order.order_id == self._failed_order_id

    @property
    def _needs_weights(self) -> bool:
        """With the KV cache released, only an update loads, as one is likely before any work."""
        order = self.order
        has_room = "weights" not in order.released and (order.awaited or not order.released)
        return has_room and order.version not in ("", self.version)

    @property
    def _needs_scores(self) -> bool:
        """Scoring needs the KV cache, so it waits while any memory is released."""
        order = self.order
        is_due = order.version == self.version != self._scored_version
        return bool(order.check.ids) and is_due and not self._loader.released

    @property
    def _has_work(self) -> bool:
        moves_memory = self._loader.released != set(self.order.released)
        is_behind = self._needs_weights or self._needs_scores or moves_memory
        return is_behind or self._stuck or self._is_overdue

    def _compare_scores(self) -> None:
        order, self._disagreement = self.order, ""
        if order.version != self.version:
            return
        if self.version == self._scored_version:
            unchanged_from = self._movement.unchanged_from
            self._disagreement = fault(self._scores, order.check, unchanged_from)
            self._movement.note_verdict(
                is_wrong=bool(self._disagreement),
                is_behind=unchanged_from in order.check.differs_from,
            )
        # Another worker's copy of the folder may have confirmed the update first.
        digest = self._digests.get(self.version, "")
        self._disagreement = self._disagreement or folder_fault(order, digest)

    async def _probe(self) -> None:
        asked_at = time.monotonic()
        try:
            info = await self._engine.probe()
            await self._reserve(info.version)
        except EngineError as error:
            await self._lose(error, asked_at)
            return
        lost_label = info.version == UNLABELLED and self.info and self.info.version != UNLABELLED
        if not self.instance or lost_label:
            self.instance, self._failed_order_id = secrets.token_hex(8), None
            self._is_overdue &= info.version != UNLABELLED
        if info.version == UNLABELLED:  # A server that has released its weights has a label.
            self._loader.released.clear()
        elif info.version == RELEASED and self.info is None and not info.release_obstacle:
            # An earlier service has left the server released.
            self._loader.released.update(("weights", "kv_cache"))
        self.info = info
        self._on_probed(info)
        self._silent_since = math.inf
        self._compare_scores()

    async def _reserve(self, held: str) -> None:
        """Waits out another service's reservation, and gives up on one that is renewed."""
        # A server with this run's weights is the run's, whoever reserved it before a crash.
        if await self._engine.reserve(by_force=held == self.order.version):
            self.in_use_since = None
            return
        self.in_use_since = self.in_use_since or time.monotonic()
        run = held.partition(".")[2].rpartition("-")[0]
        trouble = f"the run '{run}' is using it" if run else "another run is using it"
        if time.monotonic() - self.in_use_since > 1.5 * self._engine.reservation_lapse_s:
            raise SetupError(
                f"cannot attach to {self._engine.name}: {trouble}. Stop that run's inference "
                "service, or take the server out of inference.urls."
            )
        raise Refused(trouble)

    async def _lose(self, error: EngineError, asked_at: float) -> None:
        if self.instance or not self.error:
            level = logging.WARNING if self.info else logging.INFO
            log.log(level, "worker %s: %s", self._engine.name, error)
        self.instance, self.error = "", str(error)
        self._on_change()
        self._silent_since = min(self._silent_since, asked_at)
        silent_s = time.monotonic() - self._silent_since
        if silent_s >= self._settings.abort_timeout_s:
            await self._in_flight.drain()  # Its rollouts move to other workers.
        if silent_s > _RESTART_AFTER_SILENT_S:
            self._engine.restart()

    async def _carry_out(self, order: worker_pb2.WeightsOrder) -> None:
        self._is_busy, hangs = True, True
        try:
            async with self._loader.time_limit():
                await self._follow_order(order)
        except Unreachable as error:  # The order has not failed, and is tried once it is back.
            await self._lose(error, time.monotonic())
        except EngineError as error:
            log.warning("worker %s: %s", self._engine.name, error)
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
        is_spoiled = self.sound_version in ("", RELEASED, MIXED)
        if self._loader.keeps_cache and not (moves_memory or self._stuck or is_spoiled):
            await self._engine.abort(None)  # An earlier service may have left requests behind.
        else:
            await self._engine.clear()
        self._stuck = False
        if moves_memory:
            await self._loader.move_memory(set(order.released))
            self.info = await self._engine.probe()
        if self._needs_weights and order is self.order:
            await self._load(order)
        if self._needs_scores:
            await self._score()

    async def _load(self, order: worker_pb2.WeightsOrder) -> None:
        loader, movement, held = self._loader, self._movement, self.sound_version
        is_checked, initial = bool(order.check.ids), self._engine.initial_weights
        if is_checked and held == UNLABELLED and initial not in ("", order.path):
            movement.note_load(held, await loader.initial_sample(), await loader.checksum())
        assert self.info
        contents = await loader.take_weights(order, self.instance, self.info, held)
        loader.tainted = True  # Until the load has been checked.
        info = await self._engine.probe()
        if info.version != order.version:
            raise EngineError(f"it reports weights {info.version}, not {order.version}")
        if is_checked:
            movement.note_load(order.version, contents.sample, await loader.checksum())
            await self._require_movement()
        self.info, self._digests = info, {order.version: contents.digest}
        loader.tainted, self._scored_version = False, ""
        self._on_loaded()

    async def _score(self) -> None:
        version, ids = self.version, self.order.check.ids
        if self._movement.version != version:  # An earlier service has loaded it.
            self._movement.note_load(version, {}, await self._loader.checksum())
        self._scores = await self._engine.score(ids)
        self._movement.note_logprobs(self._scores)
        await self._require_movement()
        self._scored_version = version

    async def _require_movement(self) -> None:
        if self._movement.has_missed:
            self._movement.undo_load()
            await self._loader.disown()
            raise EngineError("it reported success, but its weights are the same as before")
