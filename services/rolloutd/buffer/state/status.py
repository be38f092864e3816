"""The statuses of a group, and the one table of legal moves between them."""

from collections.abc import Iterable
from enum import StrEnum


class Status(StrEnum):
    INIT = "init"
    RUNNING = "running"
    COMPLETED = "completed"
    ABORTED = "aborted"
    EXPIRED = "expired"
    FAILED = "failed"
    FILTERED = "filtered"
    ARCHIVED = "archived"
    DROPPED = "dropped"


STARTABLE = (Status.INIT, Status.ABORTED, Status.EXPIRED)
UNDELIVERED = (*STARTABLE, Status.RUNNING, Status.COMPLETED)
REJECTED = (Status.FAILED, Status.FILTERED, Status.DROPPED)

# None is a group that does not exist yet. A group may stay in its status, or be deleted from any.
# Any group at rest may be requeued, which makes it `init`.
TRANSITIONS: dict[Status | None, set[Status]] = {
    # A group that is put arrives judged, and one whose row cannot be used has failed at once.
    None: {Status.INIT, Status.COMPLETED, Status.FILTERED, Status.FAILED},
    Status.INIT: {Status.RUNNING},
    Status.RUNNING: {Status.COMPLETED, Status.ABORTED, Status.FAILED, Status.FILTERED},
    # A completed group becomes aborted when part of it must be generated or judged again.
    Status.COMPLETED: {
        Status.ARCHIVED,
        Status.EXPIRED,
        Status.DROPPED,
        Status.ABORTED,
        Status.INIT,
    },
    Status.ABORTED: {Status.RUNNING, Status.EXPIRED, Status.DROPPED, Status.INIT},
    Status.EXPIRED: {Status.RUNNING, Status.DROPPED, Status.INIT},
    Status.ARCHIVED: {Status.INIT, Status.COMPLETED},  # When `start` goes back past its batch.
    Status.FAILED: {Status.INIT},
    Status.FILTERED: {Status.INIT},
    Status.DROPPED: {Status.INIT},
}


def status_at_rest(rollout_statuses: Iterable[Status]) -> Status:
    present = set(rollout_statuses)
    order = (Status.FAILED, Status.EXPIRED, Status.ABORTED, Status.FILTERED, Status.INIT)
    return next((status for status in order if status in present), Status.COMPLETED)
