"""Advantages: each function takes a group, and gives an advantage for each of its rollouts.

That is a number, or an array for each of the rollout's sequences with an entry for every token of
its response. Where rewards are compared, a group of one, or of equal rewards, gets zeros.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.core import estimators
from rolloutd.core.group import UNPENALIZED, Group
from rolloutd.core.rewards import passes
from rolloutd.core.table import Table
from rolloutd.errors import InvalidRequest

__all__ = ["dr_grpo", "grpo", "opo", "pass_at_k", "reverse_kl", "rloo"]

Floats = NDArray[np.float64]
Estimator = Callable[[Group], Iterable[Any]]


def grpo(group: Group) -> Floats:
    """(r - mean) / (std + 1e-6), with the sample std. Shao et al. 2024, "DeepSeekMath"."""
    return _by_rollout(estimators.grpo, group)


def dr_grpo(group: Group) -> Floats:
    """r - mean. Liu et al. 2025, "Understanding R1-Zero-Like Training"."""
    return _by_rollout(estimators.dr_grpo, group)


def rloo(group: Group) -> Floats:
    """r - the mean of the other rollouts. Ahmadian et al. 2024, "Back to Basics"."""
    return _by_rollout(estimators.rloo, group)


def opo(group: Group) -> Floats:
    """r - the mean weighted by trainable tokens. Hao et al. 2025, "Optimal Reward Baseline"."""
    return _by_rollout(estimators.opo, group)


def pass_at_k(group: Group, k: int, pass_reward: float = 1.0) -> Floats:
    """The analytical form of Chen et al. 2025, "Pass@k Training".

    Give it `k` with `functools.partial`. A rollout passes if its reward, before any length
    penalty, is at least `pass_reward`.
    """
    if k < 1:
        raise InvalidRequest(f"k must be at least 1, not {k}")
    pairs = zip(group.rollouts, _by_rollout(estimators.rewards_of, group), strict=True)
    passed = np.array(
        [passes(r.reward_parts.get(UNPENALIZED, own), pass_reward) for r, own in pairs]
    )
    size, failed = len(passed), int((~passed).sum())
    if failed < k or failed == size:  # Every k of them pass, or none do.
        return np.zeros(size)
    all_fail = math.comb(failed, k) / math.comb(size, k)
    others_fail = math.comb(failed - 1, k - 1) / math.comb(size - 1, k - 1)
    return np.where(passed, all_fail, all_fail - others_fail) / math.sqrt(all_fail * (1 - all_fail))


def reverse_kl(group: Group) -> list[list[NDArray[np.float32]]]:
    """For each token, the teacher's logprob less the sampler's. It needs no reward.

    Its mean estimates -KL(student || teacher), the objective of Gu et al. 2023, "MiniLLM".
    """
    arrays = iter(estimators.reverse_kl(Table.of_groups([group])))
    return [[next(arrays) for _ in rollout.sequences] for rollout in group.rollouts]


def _by_rollout(estimate: Callable[[Table], Floats], group: Group) -> Floats:
    table = Table.of_groups([group])
    return estimate(table)[estimators.firsts(table)]
