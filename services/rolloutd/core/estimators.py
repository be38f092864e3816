"""The built-in advantages, for all groups of a table at once. Each gives one for every sequence."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.core.table import Table
from rolloutd.errors import InvalidRequest

_TEACHER = "teacher_logprobs"

Floats = NDArray[np.float64]


def grpo(table: Table) -> Floats:
    centred = dr_grpo(table)
    variance = _group_sums(table, centred**2 * firsts(table)) / _others(table)
    return centred / (np.sqrt(variance) + 1e-6)


def dr_grpo(table: Table) -> Floats:
    return _less_baseline(table, firsts(table))


def rloo(table: Table) -> Floats:
    return dr_grpo(table) * (_group_sums(table, firsts(table)) / _others(table))


def opo(table: Table) -> Floats:
    return _less_baseline(table, np.array([np.sum(mask) for mask in table.response_mask], float))


def reverse_kl(table: Table) -> list[NDArray[np.float32]]:
    for group_id, columns in zip(table.group_id, table.columns, strict=True):
        if _TEACHER not in columns:
            raise InvalidRequest(
                f"group {group_id} has no column {_TEACHER}; give its task a teacher"
            )
    rows = zip(table.response_mask, table.columns, table.logprobs, strict=True)
    return [np.where(mask, columns[_TEACHER] - logprobs, 0) for mask, columns, logprobs in rows]


BY_NAME: Mapping[str, Callable[[Table], Any]] = {
    estimate.__name__: estimate for estimate in (grpo, dr_grpo, rloo, opo, reverse_kl)
}


def rewards_of(table: Table) -> Floats:
    if None in table.reward:
        group_id = table.group_id[table.reward.index(None)]
        raise InvalidRequest(f"group {group_id} was not judged, so it has no advantages")
    return np.array(table.reward, np.float64)


def firsts(table: Table) -> NDArray[np.bool_]:
    """Marks the first sequence of each rollout."""
    marks: NDArray[np.bool_] = np.diff(table.rollout, prepend=-1) > 0
    return marks


def _others(table: Table) -> Floats:
    """How many other rollouts the group has, and at least 1."""
    return np.maximum(_group_sums(table, firsts(table)) - 1, 1)


def _less_baseline(table: Table, weights: NDArray[Any]) -> Floats:
    # Counting from the group's first reward gives exact zeros for equal rewards, whose mean could
    # differ from them by rounding.
    rewards = rewards_of(table)
    rewards -= rewards[np.searchsorted(table.group, table.group)]
    total = _group_sums(table, weights)
    return rewards - _group_sums(table, rewards * weights) / np.where(total, total, 1)


def _group_sums(table: Table, values: Any) -> Floats:
    """For each sequence, the sum over its group."""
    groups = np.array(table.group, int)
    sums: Floats = np.bincount(groups, values)[groups].astype(np.float64)
    return sums
