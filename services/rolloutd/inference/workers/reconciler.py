"""Whether one model server is there, and holds the weights that the buffer has ordered.

The reconciler compares the order with what the server itself reports, and loads until they agree.
So a restart, a late join and a failed update all take the same path.
"""

import logging
import math
import secrets
import time
from collections.abc import Callable

from rolloutd.config.services import Inference
from rolloutd.core.weights_check import fault
from rolloutd.inference.engines.base import (
    MIXED,
    RELEASED,
    UNLABELLED,
    Engine,
    EngineError,
    ServerInfo,
    Stuck,
    Unreachable,
)
from rolloutd.inference.workers.in_flight import InFlight
from rolloutd.inference.workers.loader import Loader
from rolloutd.inference.workers.tenancy import Tenancy
from rolloutd.v1 import buffer_pb2, worker_pb2

log = logging.getLogger(__name__)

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
        tenancy: Tenancy,
        *,
        on_change: Callable[[], None],
        on_probed: Callable[[ServerInfo], None],
        on_loaded: Callable[[], None],
    ) -> None:
        self.order = worker_pb2.WeightsOrder()
        self.info: ServerInfo | None = None
        self.instance = ""
        self.error = ""  # The last failure of a probe, an order or an abort.
        self._engine = engine
        self._settings = settings
        self._loader = loader
        self._in_flight = in_flight
        self._tenancy = tenancy
        self._on_change, self._on_probed, self._on_loaded = on_change, on_probed, on_loaded
        self._silent_since = math.inf
        self._scored_version, self._scores = "", list[float]()
        self._disagreement = ""  # Why those scores fail the order's check.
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
    def needs_all_weights(self) -> bool:
        """What the server holds is no base for an update of only some tensors."""
        label = self.info.version if self.info else ""
        return self._loader.tainted or bool(self._disagreement) or label in (RELEASED, MIXED)

    @property
    def state(self) -> str:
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
        return worker_pb2.WorkerClaim(
            status=status,
            released=sorted(self._loader.released),
            can_release=bool(self.info and self.info.can_release),
            failed_order_id=self._failed_order_id or "",
            loading_path=self._loader.path,
            check_logprobs=self._scores if self._scored_version == self.version else (),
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
        applies = self.order.version == self.version == self._scored_version
        self._disagreement = fault(self._scores, self.order.check) if applies else ""

    async def _probe(self) -> None:
        asked_at = time.monotonic()
        try:
            info = await self._engine.probe()
            await self._tenancy.secure(info.version, self.order.version)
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
            # An earlier service has left the server released.
            self._loader.released.update(("weights", "kv_cache"))
        self.info = info
        self._on_probed(info)
        self._silent_since = math.inf
        self._compare_scores()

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
        if self._loader.keeps_cache and not (moves_memory or self._stuck or self.needs_all_weights):
            await self._engine.abort(None)  # An earlier service may have left requests behind.
        else:
            await self._engine.clear()
        self._stuck = False
        if moves_memory:
            await self._loader.move_memory(set(order.released))
            self.info = await self._engine.probe()
        if self._needs_weights and order is self.order:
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
            self._on_loaded()
        if self._needs_scores:
            version = self.version
            self._scores = await self._engine.score(self.order.check.ids)
            self._scored_version = version
