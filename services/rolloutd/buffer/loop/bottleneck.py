"""Finds the part that limits the run, by asking often what the trainer is waiting for."""

from collections import defaultdict

from rolloutd.buffer.loop.fleet import Fleet
from rolloutd.buffer.loop.waiting import is_halted
from rolloutd.buffer.rules.admission import may_generate
from rolloutd.buffer.rules.plan import plan_batch
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.core.results import LIMITING_PARTS
from rolloutd.v1.buffer_pb2 import WorkerStatus

_SAMPLE_EVERY_S, _SAMPLE_S_A_WORKER = 0.2, 0.002
_FULL = 0.9  # Of a worker's slots.
# If generation overlaps training, the trainer is the limit only while it hardly waits at all.
_WEIGHT_OF_OVERLAPPED_TRAINING = 0.1


class Bottleneck:
    """Charges each moment to one of `LIMITING_PARTS`. None of this is stored."""

    def __init__(self, ledger: Ledger, fleet: Fleet, now: float) -> None:
        self._ledger, self._fleet = ledger, fleet
        self._sampled_at, self._step = now, ledger.run.train_step
        self._seconds: defaultdict[str, float] = defaultdict(float)  # In this step.
        self._before: dict[str, float] = {}  # In the last one.

    @property
    def part(self) -> str:
        """Empty while the run is halted, since `waiting_for` then has the one true cause."""
        if is_halted(self._ledger, plan_batch(self._ledger), self._fleet.workers):
            return ""
        total = {part: self._seconds[part] + self._before.get(part, 0) for part in LIMITING_PARTS}
        return max(total, key=total.__getitem__) if any(total.values()) else ""

    def sample(self, now: float) -> None:
        ledger, elapsed = self._ledger, now - self._sampled_at
        if elapsed < max(_SAMPLE_EVERY_S, _SAMPLE_S_A_WORKER * len(self._fleet.workers)):
            return
        if self._step != ledger.run.train_step:
            self._before, self._seconds = self._seconds, defaultdict(float)
        self._sampled_at, self._step = now, ledger.run.train_step
        if ledger.run.requested:
            self._seconds[self._awaited()] += elapsed
        elif ledger.run.taken_at is not None:
            weight = 1 if ledger.strategy.shares_gpus else _WEIGHT_OF_OVERLAPPED_TRAINING
            self._seconds["trainer"] += elapsed * weight

    def _awaited(self) -> str:
        """What a waiting call is held up by. It is empty if that is none of `LIMITING_PARTS`."""
        plan, services = plan_batch(self._ledger), self._fleet.services.values()
        if plan is None or not may_generate(self._ledger):
            return ""
        if any(task.needs_model_step is not None for task in plan.lacking):
            return "trainer"
        workers = [worker.status for worker in self._fleet.workers]
        if 2 * sum(map(_is_full, workers)) > len(workers):
            return "engines"
        rollouts = {
            "engines": sum(worker.requests + worker.held_rollouts for worker in workers),
            "tools": sum(service.rollouts.in_tools for service in services),
            "judges": sum(service.rollouts.in_judges for service in services),
        }
        return max(rollouts, key=rollouts.__getitem__) if any(rollouts.values()) else ""


def _is_full(worker: WorkerStatus) -> bool:
    return worker.held_rollouts > 0 or worker.requests >= _FULL * worker.slots
