"""The built-in advantages, for all groups of a table at once. Each gives one for every sequence.

A sequence's *peers* are those of its role in its group. With no roles, that is the whole group.
"""

import math
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import numpy as np
from numpy.typing import NDArray

from rolloutd.core.rewards import passes
from rolloutd.core.table import Table
from rolloutd.errors import InvalidRequest

_TEACHER = "teacher_logprobs"

Floats = NDArray[np.float64]
P = ParamSpec("P")


def _or_imitated(
    compare: Callable[Concatenate[Table, P], Floats],
) -> Callable[Concatenate[Table, P], Floats]:
    """A rollout that was put as messages, with no reward or no peer, gets its reward or 1."""

    @wraps(compare)
    def estimate(table: Table, /, *args: P.args, **kwargs: P.kwargs) -> Floats:
        rewards, groups = np.array(table.reward, np.float64), np.array(table.group, int)
        apart = np.flatnonzero(np.isnan(rewards) | (np.bincount(groups)[groups] == 1)).tolist()
        logprobs = zip(apart, table.take(apart).read("logprobs"), strict=True) if apart else ()
        if not (shown := {row for row, own in logprobs if np.isnan(own).any()}):
            return compare(table, *args, **kwargs)
        values = np.nan_to_num(rewards, nan=1)
        if others := [row for row in range(len(groups)) if row not in shown]:
            values[others] = compare(table.take(others), *args, **kwargs)
        return values

    return estimate


@_or_imitated
def grpo(table: Table) -> Floats:
    centred = dr_grpo(table)
    variance = _peer_sums(table, centred**2 * firsts(table)) / _others(table)
    return centred / (np.sqrt(variance) + 1e-6)


@_or_imitated
def dr_grpo(table: Table) -> Floats:
    return _less_baseline(table, firsts(table))


@_or_imitated
def rloo(table: Table) -> Floats:
    return dr_grpo(table) * (_peer_sums(table, firsts(table)) / _others(table))


@_or_imitated
def opo(table: Table) -> Floats:
    return _less_baseline(table, table.trainable_tokens)


@_or_imitated
def pass_at_k(table: Table, k: int, pass_reward: float) -> Floats:
    def advantage(passed: bool, size: int, failed: int) -> float:
        if failed < k or failed == size:  # Every k of them pass, or none do.
            return 0
        all_fail = math.comb(failed, k) / math.comb(size, k)
        others_fail = 0 if passed else math.comb(failed - 1, k - 1) / math.comb(size - 1, k - 1)
        return (all_fail - others_fail) / math.sqrt(all_fail * (1 - all_fail))

    passed = np.array([passes(reward, pass_reward) for reward in rewards_of(table)], bool)
    counts = (_peer_sums(table, own * firsts(table)).astype(int) for own in (1, ~passed))
    return np.array(list(map(advantage, passed, *counts)), np.float64)


def reverse_kl(table: Table) -> list[NDArray[np.float32]]:
    for group_id, columns in zip(table.group_id, table.columns, strict=True):
        if _TEACHER not in columns:
            raise InvalidRequest(
                f"group {group_id} has no column {_TEACHER}; give its task a teacher"
            )
    rows = zip(table.response_mask.arrays, table.columns, table.read("logprobs"), strict=True)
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
    """Marks the first sequence of each role in each rollout."""
    marks = np.zeros(len(table.rollout), bool)
    marks[np.unique(table.split_by_role(table.rollout), return_index=True)[1]] = True
    return marks


def _others(table: Table) -> Floats:
    """In how many other rollouts it has peers, and at least 1."""
    return np.maximum(_peer_sums(table, firsts(table)) - 1, 1)


def _less_baseline(table: Table, weights: NDArray[Any]) -> Floats:
    # Counting from the first peer's reward gives exact zeros for equal rewards, whose mean could
    # differ from them by rounding.
    rewards = rewards_of(table)
    peers = table.split_by_role(table.group)
    _, first, places = np.unique(peers, return_index=True, return_inverse=True)
    rewards -= rewards[first][places]
    total = _peer_sums(table, weights)
    return rewards - _peer_sums(table, rewards * weights) / np.where(total, total, 1)


def _peer_sums(table: Table, values: Any) -> Floats:
    """For each sequence, the sum over its peers."""
    peers = table.split_by_role(table.group)
    sums: Floats = np.bincount(peers, values)[peers].astype(np.float64)
    return sums
