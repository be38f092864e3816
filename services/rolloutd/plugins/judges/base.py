"""What every judge is once it is built, and what a result may look like."""

import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from rolloutd.data import Group, Rollout


class BadResult(Exception):
    """A judge or filter answered with something that is no result."""


class Score(msgspec.Struct):
    reward: float | None  # None if the rollout is not judged.
    parts: dict[str, float] = {}
    notes: dict[str, str] = {}  # Whatever else the judge gave. It goes into the metadata.


@dataclass(frozen=True)
class Scorer:
    score: Callable[[Group], Awaitable[list[Score]]]  # One for each rollout that the group holds.
    needs_whole_group: bool = False


def each_rollout(judge: Callable[[Rollout, Group], Awaitable[Score]]) -> Scorer:
    async def score(group: Group) -> list[Score]:
        return [
            await judge(rollout, replace(group, rollouts=[rollout])) for rollout in group.rollouts
        ]

    return Scorer(score)


def right_or_wrong(is_right: Callable[[str, Any], bool]) -> Scorer:
    """From a test of a response against its label."""

    async def judge(rollout: Rollout, group: Group) -> Score:
        return Score(float(is_right(rollout.response, group.label)))

    return each_rollout(judge)


def read_score(result: Any) -> Score:
    """A number, or a mapping with `reward` (or verl's `score`) and more by name."""
    named = dict(result) if isinstance(result, Mapping) else {"reward": result}
    reward = named.pop("reward" if "reward" in named else "score", None)
    numbers = {str(name): value for name, value in named.items() if _is_number(value)}
    if not _is_number(reward) or not all(map(math.isfinite, (reward, *numbers.values()))):
        wanted = "a finite number, or a mapping with one under 'reward' and no NaN"
        raise BadResult(f"returned {result!r:.200}, not {wanted}")
    notes = {
        str(name): f"{value!s:.1000}" for name, value in named.items() if not _is_number(value)
    }
    return Score(float(reward), {name: float(value) for name, value in numbers.items()}, notes)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating | np.bool_)
