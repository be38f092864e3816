"""Stands in for the inference services. It reports the counts of tokens, and no tokens."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from rolloutd.buffer.loop.fleet import Fleet
from rolloutd.buffer.loop.nodes import Outbox, lease_of
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import GroupRecord, RolloutRecord
from rolloutd.inference.workers.admission import with_queue
from rolloutd.planner.engines import REQUEST, Engines
from rolloutd.planner.lengths import Lengths
from rolloutd.v1 import rollout_pb2
from rolloutd.v1 import worker_pb2 as pb

_NAME = "planned"


@dataclass
class _Job:
    group: GroupRecord
    open_rollouts: int
    results: dict[int, tuple[int, bool]] = field(default_factory=dict)  # Tokens, and if it ended.


class PaperService:
    """It reports a group only when that ends or is recalled, and offers room as rollouts end."""

    def __init__(
        self, ledger: Ledger, fleet: Fleet, engines: Engines, lengths: Mapping[str, Lengths]
    ) -> None:
        self._ledger, self._fleet, self._engines, self._lengths = ledger, fleet, engines, lengths
        self._numbers = np.random.default_rng(1)
        self._jobs: dict[int, _Job] = {}
        self._final_lengths: dict[int, int] = {}  # Of the rollouts that were interrupted.
        self._unreported = Counter[int]()  # By group: rollouts that have ended.
        self._outbox: Outbox = asyncio.Queue()
        fleet.receive(_NAME, self._outbox, pb.WorkRequest(hello=pb.Hello(service_id=_NAME)))

    def start(self, groups: list[GroupRecord]) -> None:
        requests = [request for group in groups for request in self._requests_of(group)]
        self._engines.add(np.array(requests, REQUEST))

    def report(self) -> None:
        """Reports the groups that have ended, and those that the fleet has recalled."""
        requests = self._engines.requests
        leaving = requests["tokens"] >= requests["length"]
        if service := self._fleet.services.get(_NAME):
            recalled = [lease.group_id for lease in service.pending.recalled]
            leaving |= np.isin(requests["group_id"], recalled)
            service.pending.Clear()
        message = pb.WorkRequest()
        for job in self._end(self._engines.remove(leaving)):
            _describe(job, message.reports.add())
        slots = self._engines.count * self._engines.settings.max_running_requests
        message.rollouts.ended = self._unreported.total()
        claim = message.workers.add(capacity=with_queue(slots))
        claim.status.state, claim.status.weights_version = "ready", self._ledger.run.weights.version
        self._fleet.receive(_NAME, self._outbox, message)

    def _requests_of(self, group: GroupRecord) -> list[tuple[float, ...]]:
        lengths = self._lengths[group.task_name]
        most = self._ledger.config.task_by_name[group.task_name].sampling.max_tokens
        rollouts = [rollout for rollout in group.rollouts if not rollout.finished]
        self._jobs[group.group_id] = _Job(group, len(rollouts))
        drawn = lengths.draw(group.group_id, len(rollouts), self._numbers).clip(max=most).tolist()
        requests: list[tuple[float, ...]] = []
        for rollout, new_length in zip(rollouts, drawn, strict=True):
            known = self._final_lengths.pop(rollout.rollout_id, new_length)
            sizes = lengths.prompt_tokens, rollout.tokens, known if rollout.tokens else new_length
            uncached = lengths.prompt_tokens / len(rollouts)
            uncached += 0 if self._ledger.config.production.keep_cache else rollout.tokens
            requests.append((group.group_id, rollout.rollout_id, *sizes, uncached))
        return requests

    def _end(self, requests: NDArray[np.void]) -> list[_Job]:
        """Gives the jobs that these requests were the last of."""
        ended = []
        for group_id, rollout_id, _, tokens, length, _ in requests.tolist():
            job = self._jobs[group_id]
            job.results[rollout_id] = tokens, tokens >= length
            if tokens < length:
                self._final_lengths[rollout_id] = length
            self._unreported[group_id] += 1
            if len(job.results) == job.open_rollouts:
                ended.append(self._jobs.pop(group_id))
                del self._unreported[group_id]
        return ended


def _describe(job: _Job, report: pb.Report) -> None:
    report.lease.CopyFrom(lease_of(job.group))
    report.number, report.final = 1, True
    step = job.group.lease.model_step if job.group.lease else 0
    for rollout in job.group.rollouts:
        tokens, has_ended = job.results.get(rollout.rollout_id, (0, False))
        if tokens > rollout.tokens:
            status = rollout_pb2.STATUS_COMPLETED if has_ended else rollout_pb2.STATUS_RUNNING
            summary = _summary(rollout, tokens, step)
            summary.finished = has_ended
            own = report.rollouts.add(rollout_id=rollout.rollout_id, status=status, summary=summary)
            own.stored.name = _NAME


def _summary(before: RolloutRecord, tokens: int, step: int) -> pb.Summary:
    trainable = dict(before.trainable_by_step)
    trainable[step] = trainable.get(step, 0) + tokens - before.tokens
    return pb.Summary(
        tokens=tokens, oldest_step=min(trainable), newest_step=step, trainable=trainable
    )
