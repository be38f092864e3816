"""How long a task's prompts and responses are."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rolloutd.core.group import Group

_SAMPLES = 50_000


@dataclass(frozen=True)
class Lengths:
    """A response has `exp(a + b)` tokens, with `a` drawn for its prompt and `b` for itself."""

    prompt_tokens: int
    of_prompts: NDArray[np.float64]  # The values that `a` is drawn from.
    of_rollouts: NDArray[np.float64]  # Likewise for `b`.

    @property
    def median_tokens(self) -> float:
        return float(np.exp(np.median(self.of_prompts) + np.median(self.of_rollouts)))

    def draw(self, group_id: int, count: int, numbers: np.random.Generator) -> NDArray[np.int64]:
        """A group that is generated again keeps its `a`."""
        a = self.of_prompts[hash((group_id,)) % len(self.of_prompts)]
        b = self.of_rollouts[numbers.integers(len(self.of_rollouts), size=count)]
        lengths: NDArray[np.int64] = np.maximum(1, np.exp(a + b).round()).astype(np.int64)
        return lengths


def lognormal(
    prompt_tokens: int, median_tokens: float, prompt_sigma: float, rollout_sigma: float
) -> Lengths:
    numbers = np.random.default_rng(0)
    of_prompts = numbers.normal(np.log(median_tokens), prompt_sigma, _SAMPLES)
    return Lengths(prompt_tokens, of_prompts, numbers.normal(0, rollout_sigma, _SAMPLES))


def as_in(groups: Sequence[Group]) -> Lengths:
    """A rollout's length is all of its responses, with any replies in them."""
    logs = [
        np.log([max(1, sum(len(s.response_ids) for s in r.sequences)) for r in group.rollouts])
        for group in groups
    ]
    return Lengths(
        prompt_tokens=round(np.mean([len(group.prompt_ids) for group in groups])),
        of_prompts=np.array([own.mean() for own in logs]),
        of_rollouts=np.concatenate([own - own.mean() for own in logs]),
    )
