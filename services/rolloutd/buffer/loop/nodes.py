"""One inference service as the buffer sees it, and what its workers' claims mean."""

import asyncio
import operator
from dataclasses import dataclass, field

from rolloutd.buffer.state.records import GroupRecord
from rolloutd.core import pace
from rolloutd.v1 import worker_pb2 as pb

_REPORTS_PER_S = 50  # Of running groups, from all services together. The rest are only stored.
_GATHER_S_A_SERVICE, _LONGEST_GATHER_S = 0.004, 0.5

Outbox = asyncio.Queue[pb.WorkResponse | None]
"""The messages for one stream. None ends the stream."""


@dataclass(eq=False)
class Service:
    service_id: str
    last_seen: float
    outbox: Outbox | None = None  # None while it is not connected.
    claims: list[pb.WorkerClaim] = field(default_factory=list)  # As it sent them. Never changed.
    workers: list[pb.WorkerClaim] = field(default_factory=list)  # The same, after the vote.
    outages: dict[str, str] = field(default_factory=dict)  # By task.
    rollouts: pb.RolloutCounts = field(default_factory=pb.RolloutCounts)
    told: dict[str, bytes] = field(default_factory=dict)  # The standing fields sent on this stream.
    # By lease token: the task whose statistics count the recall, or None for an evaluation.
    recalled: dict[str, str | None] = field(default_factory=dict)
    due: dict[str, float] = field(default_factory=dict)  # When each recalled lease must be back.
    pending: pb.WorkResponse = field(default_factory=pb.WorkResponse)  # Sent after the commit.
    offer_reply: pb.OfferReply = field(default_factory=pb.OfferReply)  # To the latest offer.

    _capacity: tuple[object, str, int] = (
        None,
        "",
        0,
    )  # With the workers and the version it is for.

    def take_claims(self, message: pb.WorkRequest) -> bool:
        """Gives whether the vote must be held again."""
        was_overruled = any(map(operator.is_not, self.claims, self.workers))
        self.claims = self.workers = message.workers[:]
        return was_overruled or not message.only_load_changed

    def capacity(self, version: str) -> int:
        if self._capacity[0] is not self.workers or self._capacity[1] != version:
            total = sum([worker.capacity for worker in self.workers if serves(worker, version)])
            self._capacity = self.workers, version, total
        return self._capacity[2]

    def has_answered(self, offer: pb.Offer) -> bool:
        return self.offer_reply.offer_id == offer.offer_id

    def hang_up(self) -> None:
        if self.outbox:
            self.outbox.put_nowait(None)
        self.outbox, self.outages = None, {}
        self.claims = self.workers = []
        self.rollouts = pb.RolloutCounts()


def serves(worker: pb.WorkerClaim, version: str) -> bool:
    return worker.status.state == "ready" and worker.status.weights_version == version


def holds(worker: pb.WorkerClaim, version: str) -> bool:
    """The worker has these weights, though it may be set aside or have released its KV cache."""
    is_settled = worker.set_aside or worker.status.state in ("ready", "released")
    return is_settled and worker.status.weights_version == version


def typical_pace(workers: list[pb.WorkerClaim]) -> pb.Pace:
    """Empty for a lone worker, which has no other to be slower than."""
    up = [worker for worker in workers if worker.set_aside or worker.status.state != "failed"]
    return pace.typical(worker.pace for worker in up if len(up) > 1 and not worker.set_aside)


def pacing(services: int) -> pb.Pacing:
    gather_s = min(_GATHER_S_A_SERVICE * (services - 1), _LONGEST_GATHER_S)
    return pb.Pacing(reports_per_s=_REPORTS_PER_S / services, gather_s=gather_s)


def lease_of(group: GroupRecord) -> pb.Lease:
    return pb.Lease(group_id=group.group_id, token=group.lease.token if group.lease else "")
