"""The kinds of work: how the groups of each are treated, and which lane they wait in."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, NamedTuple


class Origin(StrEnum):
    """Where a group came from. The values are stored."""

    DATASET = "dataset"
    PUT = "outside"  # Put by a producer.
    TRAINER = "trainer"  # From the prompts of a call, and only for that call's batch.
    EVAL = "eval"


class Lane(NamedTuple):
    """Groups that queue together. A task's lane holds both its drawn and its put groups."""

    kind: Literal["task", "trainer", "eval"]
    task_name: str | None = None  # With None, the lane has the groups of every task.


TRAINER_LANE = Lane("trainer")
EVAL_LANE = Lane("eval")


def task_lane(task_name: str) -> Lane:
    return Lane("task", task_name)


def eval_lane(task_name: str) -> Lane:
    """One eval task's part of `EVAL_LANE`."""
    return Lane("eval", task_name)


@dataclass(frozen=True)
class Policy:
    """How the groups of one origin are treated.

    Attributes:
        of_call: The group exists for one call, which needs every one of its groups. So no filter
            may reject it.
        drawn: The prompt moved a dataset's cursor. So it is counted if no batch delivers it, and
            it can be requeued.
        regenerable: The run generates the group, and can do so again. Otherwise a group that is
            too stale, or that a rewind has made void, is given up.
        trained: The group is meant for a batch. So it counts in the tallies, goes stale, is
            saved in checkpoints, and keeps its agents when it is recalled.
    """

    of_call: bool
    drawn: bool
    regenerable: bool
    trained: bool


POLICIES: Mapping[Origin, Policy] = {
    Origin.DATASET: Policy(of_call=False, drawn=True, regenerable=True, trained=True),
    Origin.PUT: Policy(of_call=False, drawn=False, regenerable=False, trained=True),
    Origin.TRAINER: Policy(of_call=True, drawn=False, regenerable=True, trained=True),
    Origin.EVAL: Policy(of_call=True, drawn=False, regenerable=True, trained=False),
}


def lanes_of(origin: Origin, task_name: str) -> tuple[Lane, ...]:
    """Every lane in which such a group is found."""
    if origin is Origin.EVAL:
        return EVAL_LANE, eval_lane(task_name)
    return (TRAINER_LANE if origin is Origin.TRAINER else task_lane(task_name),)
