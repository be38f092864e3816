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
TRANSITIONS: dict[Status | None, set[Status]] = {
    None: {Status.INIT},
    Status.INIT: {Status.RUNNING},
    Status.RUNNING: {Status.COMPLETED, Status.ABORTED, Status.FAILED, Status.FILTERED},
    # A completed group becomes aborted when `start` discards the weights that made part of it.
    Status.COMPLETED: {Status.ARCHIVED, Status.EXPIRED, Status.DROPPED, Status.ABORTED},
    Status.ABORTED: {Status.RUNNING, Status.EXPIRED, Status.DROPPED},
    Status.EXPIRED: {Status.RUNNING, Status.DROPPED},
    Status.ARCHIVED: {Status.INIT},
    Status.FAILED: set(),
    Status.FILTERED: set(),
    Status.DROPPED: set(),
}


def status_at_rest(rollout_statuses: Iterable[Status]) -> Status:
    present = set(rollout_statuses)
    order = (Status.FAILED, Status.EXPIRED, Status.ABORTED, Status.FILTERED, Status.INIT)
    return next((status for status in order if status in present), Status.COMPLETED)
