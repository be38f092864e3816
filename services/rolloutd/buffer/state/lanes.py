"""The kinds of work: how the groups of each are treated, and which lane they wait in."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class Origin(StrEnum):
    """Where a group came from. The values are stored."""

    DATASET = "dataset"
    PUT = "outside"  # Put by a producer.
    TRAINER = "trainer"  # From the prompts of a call, and only for that call's batch.
    EVAL = "eval"


class LaneKind(StrEnum):
    TASK = "task"
    TRAINER = "trainer"
    EVAL = "eval"


class Lane(NamedTuple):
    """Groups that queue together. A task's lane holds both its drawn and its put groups."""

    kind: LaneKind
    task_name: str | None = None  # With None, the lane has the groups of every task.


TRAINER_LANE = Lane(LaneKind.TRAINER)
EVAL_LANE = Lane(LaneKind.EVAL)


def task_lane(task_name: str) -> Lane:
    return Lane(LaneKind.TASK, task_name)


def eval_lane(task_name: str) -> Lane:
    """One eval task's part of `EVAL_LANE`."""
    return Lane(LaneKind.EVAL, task_name)


@dataclass(frozen=True)
class Policy:
    """How the groups of one origin are treated.

    Attributes:
        lane_kind: Where the group waits.
        drawn: The prompt moved a dataset's cursor. So it is counted if no batch delivers it, and
            it can be requeued.
        regenerable: The run generates the group, and can do so again. Otherwise a group that is
            too stale, or that a rewind has made void, is given up.
        filtered: The task's filter may reject the group.
        trained: The group is meant for a batch. So it counts in the tallies, goes stale, is
            saved in checkpoints, and keeps its agents when it is recalled.
    """

    lane_kind: LaneKind
    drawn: bool
    regenerable: bool
    filtered: bool
    trained: bool

    @property
    def of_call(self) -> bool:
        """The group exists for one call, which needs every one of its groups."""
        return self.lane_kind is not LaneKind.TASK


# fmt: off
POLICIES: Mapping[Origin, Policy] = {
    #                      lane_kind         drawn  regenerable  filtered  trained
    Origin.DATASET: Policy(LaneKind.TASK,    True,  True,        True,     True),
    Origin.PUT:     Policy(LaneKind.TASK,    False, False,       True,     True),
    Origin.TRAINER: Policy(LaneKind.TRAINER, False, True,        False,    True),
    Origin.EVAL:    Policy(LaneKind.EVAL,    False, True,        False,    False),
}
# fmt: on


def lanes_of(origin: Origin, task_name: str) -> tuple[Lane, ...]:
    """Every lane in which such a group is found."""
    match POLICIES[origin].lane_kind:
        case LaneKind.TASK:
            return (task_lane(task_name),)
        case LaneKind.TRAINER:
            return (TRAINER_LANE,)
        case LaneKind.EVAL:
            return EVAL_LANE, eval_lane(task_name)
