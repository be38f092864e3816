"""Decides whose fault a failed request is: the worker's, or the prompt's.

A rollout fails only by requests to workers that then prove sound, and only once a second worker has
had a try, on this service or another. A group that keeps being there when workers die is tried
apart from other such groups, and fails if that worker dies too.

A group's count of such deaths is only in the buffer's memory, so a restart of the buffer resets it.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence

from rolloutd.inference.engines.base import EngineError, Refused
from rolloutd.inference.interrupt import Interrupted
from rolloutd.inference.rollouts.gate import Gate
from rolloutd.inference.workers.worker import Worker
from rolloutd.v1 import worker_pb2

log = logging.getLogger(__name__)

_MAX_FAILURES = 5  # In a row.
_FIRST_BACKOFF_S = 0.05
_SUSPECT_AFTER_CRASHES = 2


class Setbacks:
    """Of one group. They go back to the buffer with it, so that they follow it to any service."""

    def __init__(self) -> None:
        self.may_hand_back = self.handed_back = False
        self.crashes = 0
        self.probation = asyncio.Lock()  # A suspect group sends one request at a time.
        self.is_convicted = False
        self._crashed: set[str] = set()

    @property
    def is_suspect(self) -> bool:
        return self.crashes >= _SUSPECT_AFTER_CRASHES

    def read(self, assignment: worker_pb2.Assignment) -> None:
        self.may_hand_back = assignment.may_hand_back
        self.handed_back = assignment.setbacks.handed_back
        self.crashes = assignment.setbacks.crashes

    def note_crash(self, instance: str) -> None:
        if instance not in self._crashed:
            self._crashed.add(instance)
            self.crashes += 1

    def write(self, report: worker_pb2.Report) -> None:
        if self.crashes or self.handed_back:
            report.setbacks.crashes, report.setbacks.handed_back = self.crashes, self.handed_back


class Failures:
    """Of one rollout, since its last token."""

    def __init__(self, setbacks: Setbacks, gate: Gate) -> None:
        self._setbacks = setbacks
        self._gate = gate
        self._by_worker = Counter[Worker]()

    def clear(self) -> None:
        self._by_worker.clear()

    @property
    def backoff_s(self) -> float:
        return _FIRST_BACKOFF_S * (1 << min(self._by_worker.total(), _MAX_FAILURES - 1))

    def least_failed(self, workers: Sequence[Worker]) -> Sequence[Worker]:
        if not self._by_worker:
            return workers
        fewest = min(self._by_worker[worker] for worker in workers)
        return [worker for worker in workers if self._by_worker[worker] == fewest]

    async def add(self, worker: Worker, error: EngineError, workers: Sequence[Worker]) -> None:
        """Returns if the rollout should try again, and raises if it should not do so here."""
        self._by_worker[worker] += _MAX_FAILURES if isinstance(error, Refused) else 1
        if self._are_too_many(workers):
            await worker.health.examine()
        else:
            worker.health.note_failure()
        if not worker.serves(self._gate.version):
            return
        if not self._are_too_many(workers):
            log.warning("worker %s: %s; trying again", worker.name, error)
        elif self._setbacks.may_hand_back and len(self._by_worker) == 1:
            log.warning("worker %s: %s; another service will try the group", worker.name, error)
            self._setbacks.handed_back = True
            raise Interrupted
        elif isinstance(error, Refused):
            raise error
        else:
            names = " and ".join(failed.name for failed in self._by_worker)
            raise EngineError(f"worker {names} failed {self._by_worker.total()} times: {error}")

    def _are_too_many(self, workers: Sequence[Worker]) -> bool:
        """Failures on a worker that has stopped serving since were not the prompt's fault."""
        serving = [worker for worker in workers if worker.serves(self._gate.version)]
        self._by_worker = Counter({w: n for w in serving if (n := self._by_worker[w])})
        tried_enough = len(self._by_worker) >= min(2, len(serving))
        return tried_enough and self._by_worker.total() >= _MAX_FAILURES
