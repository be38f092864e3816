"""The metrics of an evaluation. `proto/rolloutd/v1/buffer.proto` defines each of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from rolloutd.core.group import UNPENALIZED
from rolloutd.core.packing import ID_BYTES
from rolloutd.core.sequence import wire_sequences
from rolloutd.v1 import rollout_pb2
from rolloutd.v1.buffer_pb2 import EvalMetrics


@dataclass(frozen=True)
class GroupScores:
    """One group, without its tokens."""

    data_source: str
    failed: bool
    rewards: list[float]
    passed: int
    lengths: list[int]
    truncated: int


def scores_of(group: rollout_pb2.Group, pass_reward: float) -> GroupScores:
    failed = group.status != rollout_pb2.STATUS_COMPLETED
    rollouts = [] if failed else list(group.rollouts)
    judged = [rollout for rollout in rollouts if rollout.HasField("reward")]
    return GroupScores(
        data_source=group.data_source,
        failed=failed,
        rewards=[rollout.reward for rollout in judged],
        passed=sum(r.reward_parts.get(UNPENALIZED, r.reward) >= pass_reward for r in judged),
        lengths=[
            sum(len(one.response_ids) for one in wire_sequences(rollout)) // ID_BYTES
            for rollout in rollouts
        ],
        truncated=sum(r.finish_reason != rollout_pb2.FINISH_REASON_STOP for r in rollouts),
    )


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples hold one that passed (Chen et al. 2021, "Codex")."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def metrics_of(groups: Sequence[GroupScores]) -> EvalMetrics:
    lengths = [length for group in groups for length in group.lengths]
    metrics = EvalMetrics(
        groups=len(groups),
        failed_groups=sum(group.failed for group in groups),
        rollouts=len(lengths),
    )
    if lengths:
        metrics.response_tokens_mean = fmean(lengths)
        metrics.truncated_fraction = sum(group.truncated for group in groups) / len(lengths)
    if judged := [group for group in groups if group.rewards]:
        rewards = [reward for group in judged for reward in group.rewards]
        metrics.reward_mean = fmean(rewards)
        metrics.accuracy = sum(group.passed for group in judged) / len(rewards)
        size = min(len(group.rewards) for group in judged)
        for k in {size, *(2**power for power in range(size.bit_length()))}:
            metrics.pass_at_k[k] = fmean(pass_at_k(len(g.rewards), g.passed, k) for g in judged)
    return metrics
