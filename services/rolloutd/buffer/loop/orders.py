"""One order to the workers, and what their claims say of it."""

import secrets
from collections.abc import Callable, Collection, Sequence

from rolloutd.buffer.loop.fleet import Fleet
from rolloutd.buffer.loop.nodes import holds
from rolloutd.buffer.state.records import Weights
from rolloutd.core.weights_check import gap
from rolloutd.v1.buffer_pb2 import Broadcast, WeightsResult
from rolloutd.v1.worker_pb2 import WeightsOrder, WorkerClaim


class Load:
    """An order to load weights. It only reads the fleet."""

    def __init__(
        self,
        fleet: Fleet,
        weights: Weights,
        logprobs: Sequence[float] = (),
        broadcast: Broadcast | None = None,
        is_abandoned: Callable[[], bool] = lambda: False,
    ) -> None:
        """`logprobs` are the trainer's for the fixed sequence, if it gave any. Once `is_abandoned`
        holds, workers that have not answered are no longer waited for.
        """
        self.weights, self.logprobs = weights, logprobs
        self.order = WeightsOrder(order_id=secrets.token_hex(4), awaited=True, broadcast=broadcast)
        self._fleet, self._is_abandoned = fleet, is_abandoned

    def is_confirmed(self) -> bool:
        return any(map(self._has_loaded, self._fleet.workers))

    def all_answered(self) -> bool:
        return self._is_abandoned() or not any(map(self._may_yet_load, self._fleet.workers))

    def is_decided(self) -> bool:
        # A worker that comes up later can load a folder, but it has missed a broadcast.
        may_fail = self.order.HasField("broadcast") or any(map(self._failed, self._fleet.workers))
        return self.is_confirmed() or (may_fail and self.all_answered())

    def result(self, check_ids: Sequence[int]) -> WeightsResult:
        confirmed = list(filter(self._has_loaded, self._fleet.workers))
        scores = [worker.check_logprobs for worker in confirmed if worker.check_logprobs]
        gaps = [gap(own, self.logprobs) for own in scores if self.logprobs]
        return WeightsResult(
            weights_version=self.weights.version,
            confirmed_workers=[worker.status.name for worker in confirmed],
            check_ids=check_ids if scores else (),
            check_logprobs=scores[0] if scores else (),
            check_gap=max(gaps, default=None),
            failed_workers={
                worker.status.name: worker.status.error or f"it is {worker.status.state}"
                for worker in self._fleet.workers
                if not self._has_loaded(worker)
            },
        )

    def _has_loaded(self, worker: WorkerClaim) -> bool:
        return holds(worker, self.weights.version)

    def _failed(self, worker: WorkerClaim) -> bool:
        disagrees = worker.disagrees and worker.status.weights_version == self.weights.version
        return disagrees or worker.failed_order_id == self.order.order_id

    def _may_yet_load(self, worker: WorkerClaim) -> bool:
        has_answered = self._has_loaded(worker) or self._failed(worker)
        return bool(worker.status.instance) and not has_answered


class MemoryMove:
    """An order to leave exactly `parts` of the workers' memory released."""

    def __init__(self, fleet: Fleet, parts: Collection[str]) -> None:
        self.order = WeightsOrder(order_id=secrets.token_hex(4))
        self._fleet, self._parts = fleet, set(parts)

    def all_answered(self) -> bool:
        workers = self._fleet.workers
        return bool(workers) and all(map(self._has_answered, workers))

    def all_complied(self) -> bool:
        return all(self._complies(own) for own in self._fleet.workers if own.status.instance)

    def _complies(self, worker: WorkerClaim) -> bool:
        is_settled = worker.status.state in ("ready", "released", "failed")
        return is_settled and set(worker.released) == self._parts

    def _has_answered(self, worker: WorkerClaim) -> bool:
        is_down = worker.status.state == "failed" and not worker.status.instance
        return self._complies(worker) or is_down or worker.failed_order_id == self.order.order_id
