"""Advantages: each function takes a group, and gives an advantage for each of its rollouts.

That is a number, or an array for each of the rollout's sequences with an entry for every token of
its response. Where rewards are compared, a group of one, or of equal rewards, gets zeros.

A role is compared with the same role in the group's other rollouts. The functions that compare give
a numpy array of numbers, unless a rollout has several roles: then they give arrays for sequences.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.core import estimators
from rolloutd.core.group import Group
from rolloutd.core.rewards import unpenalized
from rolloutd.core.table import Table
from rolloutd.errors import InvalidRequest

__all__ = ["dr_grpo", "grpo", "opo", "pass_at_k", "reverse_kl", "rloo"]

Floats = NDArray[np.float64]
Estimator = Callable[[Group], Iterable[Any]]


def grpo(group: Group) -> Any:
    """(r - mean) / (std + 1e-6), with the sample std. Shao et al. 2024, "DeepSeekMath"."""
    return _by_rollout(estimators.grpo, group)


def dr_grpo(group: Group) -> Any:
    """r - mean. Liu et al. 2025, "Understanding R1-Zero-Like Training"."""
    return _by_rollout(estimators.dr_grpo, group)


def rloo(group: Group) -> Any:
    """r - the mean of the other rollouts. Ahmadian et al. 2024, "Back to Basics"."""
    return _by_rollout(estimators.rloo, group)


def opo(group: Group) -> Any:
    """r - the mean weighted by trainable tokens. Hao et al. 2025, "Optimal Reward Baseline"."""
    return _by_rollout(estimators.opo, group)


def pass_at_k(group: Group, k: int, pass_reward: float = 1.0) -> Any:
    """The analytical form of Chen et al. 2025, "Pass@k Training".

    Give it `k` with `functools.partial`. A rollout passes if its reward, before any length
    penalty, is at least `pass_reward`.
    """
    if k < 1:
        raise InvalidRequest(f"k must be at least 1, not {k}")
    return _by_rollout(lambda own: estimators.pass_at_k(own, k, pass_reward), unpenalized(group))


def reverse_kl(group: Group) -> list[list[NDArray[np.float32]]]:
    """For each token, the teacher's logprob less the sampler's. It needs no reward.

    Its mean estimates -KL(student || teacher), the objective of Gu et al. 2023, "MiniLLM".
    """
    arrays = iter(estimators.reverse_kl(Table.of_groups([group])))
    return [[next(arrays) for _ in rollout.sequences] for rollout in group.rollouts]


def _by_rollout(estimate: Callable[[Table], Floats], group: Group) -> Any:
    table = Table.of_groups([group])
    values, firsts = estimate(table), estimators.firsts(table)
    if firsts.sum() == len(group.rollouts):
        return values[firsts]
    arrays = map(np.full, table.sizes, values)
    return [[next(arrays) for _ in rollout.sequences] for rollout in group.rollouts]
