"""What a service tells of a group under one lease, and the pieces that go with it."""

from collections.abc import Iterable
from itertools import count, islice

from rolloutd.core.payloads import piece_names, split
from rolloutd.inference.rollouts.builder import RolloutBuilder
from rolloutd.v1 import worker_pb2 as pb
from rolloutd.v1.rollout_pb2 import STATUS_COMPLETED

_Held = tuple[int, int, bool, str, int]
"""A rollout's id and session, whether it is completed, and the name and number of its pieces."""


class Reporter:
    """A rollout is written whole when it first changes under the lease, and in deltas from then on.

    So every name begins with this lease's token, and no other holder of the group can use it.
    """

    def __init__(self, assignment: pb.Assignment) -> None:
        self.lease = pb.Lease(group_id=assignment.lease.group_id, token=assignment.lease.token)
        self.key = assignment.key
        self.report = pb.Report(lease=self.lease)
        self._own: dict[int, pb.RolloutReport] = {}  # By rollout id. They are parts of `report`.
        self._held = _as_held(assignment)
        self._writes = count()
        self._replaced: dict[str, bytes] = {}  # The pieces of those tries, in case Redis loses any.
        self._replaced_written = 0

    def add(self, builders: Iterable[RolloutBuilder]) -> dict[str, bytes]:
        """Brings `report` up to date with these rollouts, and gives their new pieces by name."""
        named: dict[str, bytes] = {}
        for builder in builders:
            rollout = builder.rollout
            own = self._own.get(rollout.rollout_id)
            data, is_delta = builder.take_news(may_append=own is not None)
            if own is None:
                own = self._own[rollout.rollout_id] = self.report.rollouts.add()
            own.rollout_id, own.status = rollout.rollout_id, rollout.status
            own.summary.CopyFrom(builder.summary())
            stored, pieces = own.stored, split(data)
            if is_delta:
                stored.more += len(pieces)
                stored.size += len(data)
                stored.delta_size += len(data)
            else:
                stored.name, stored.more = (
                    f"{self.lease.token}.{next(self._writes)}",
                    len(pieces) - 1,
                )
                stored.size, stored.delta_size = len(data), 0
            names = piece_names(stored.name, stored.more)
            named.update(zip(names[-len(pieces) :], pieces, strict=True))
            ids = rollout.rollout_id, rollout.session_id
            self._held[rollout.rollout_id] = (*ids, builder.completed, stored.name, stored.more)
            self.report.error = self.report.error or rollout.error
        self.report.number += 1
        return named

    def add_replaced(self, tries: Iterable[RolloutBuilder]) -> dict[str, bytes]:
        """Like `add`, which must follow, for tries that others have taken the place of."""
        for builder in tries:
            data, _ = builder.take_news(may_append=False)
            name, pieces = f"{self.lease.token}.{next(self._writes)}", split(data)
            self.report.replaced.add(
                rollout_id=builder.rollout.rollout_id,
                status=builder.rollout.status,
                summary=builder.summary(),
                stored=pb.Stored(name=name, more=len(pieces) - 1, size=len(data)),
            )
            self._replaced.update(zip(piece_names(name, len(pieces) - 1), pieces, strict=True))
        start, self._replaced_written = self._replaced_written, len(self._replaced)
        return dict(islice(self._replaced.items(), start, None))

    def write_replaced_again(self) -> None:
        """The next `add_replaced` gives all their pieces, which are the same under each name."""
        self._replaced_written = 0

    def has_written(self, builder: RolloutBuilder) -> bool:
        return builder.rollout.rollout_id in self._own

    def is_as_reported(self, assignment: pb.Assignment) -> bool:
        """Whether a new lease has the group just as this one's last report left it."""
        return (assignment.key, _as_held(assignment)) == (self.key, self._held)


def _as_held(assignment: pb.Assignment) -> dict[int, _Held]:
    return {
        one.rollout_id: (
            *(one.rollout_id, one.session_id, one.status == STATUS_COMPLETED),
            *(stored.name, stored.more),
        )
        for one, stored in zip(assignment.group.rollouts, assignment.rollouts, strict=True)
    }
