"""A batch, and the ways from it to a gradient."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rolloutd import advantages as estimators
from rolloutd.advantages import Estimator
from rolloutd.client.splitting import split
from rolloutd.client.tensors import Sample, Tensors, to_tensors
from rolloutd.core.group import Group
from rolloutd.core.results import BatchStats
from rolloutd.errors import InvalidRequest

_BY_NAME: Mapping[str, Estimator] = {
    name: getattr(estimators, name) for name in ("grpo", "dr_grpo", "rloo", "opo")
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """The groups of one training step.

    Attributes:
        train_step: The step that names this batch.
        model_step: The run's model step when the batch was taken.
        replayed: The batch had been taken before this call.
        short: The datasets ended, so there are fewer groups than asked for.
        groups: Task by task, each in the order of its replay policy. With `shard`, only its own.
        stats: Timing, leftovers and counters, of the whole batch.
        trainable_tokens: Those with mask 1 in the whole batch. Divide a summed loss by this.
    """

    train_step: int
    model_step: int
    replayed: bool
    short: bool
    groups: list[Group] = field(repr=False)
    stats: BatchStats
    trainable_tokens: int
    _shard_lengths: Sequence[Sequence[int]] = field(default=(), repr=False)

    def padded(self, *, advantages: str | Estimator | None = "grpo", pad_id: int = 0) -> Tensors:
        """All rollouts in order, one in each row.

        Args:
            advantages: "grpo", "dr_grpo", "rloo", "opo", a function of a group, or None.
            pad_id: Any id that the model has. No loss falls on it.
        """
        return self._tensors(self._samples(advantages), False, pad_id, advantages)

    def packed(self, *, advantages: str | Estimator | None = "grpo", pad_id: int = 0) -> Tensors:
        """All rollouts in order, end to end in one row. The arguments are those of `padded`."""
        return self._tensors(self._samples(advantages), True, pad_id, advantages)

    def micro_batches(
        self,
        max_tokens: int,
        *,
        packed: bool = False,
        advantages: str | Estimator | None = "grpo",
        pad_id: int = 0,
    ) -> list[Tensors]:
        """Splits the rollouts into parts of at most `max_tokens`, padding included.

        Advantages are those of the whole groups. All shards of a batch give the same number of
        parts, so ranks stay in step: one with too few rollouts gets parts that are only padding.

        Raises:
            InvalidRequest: A rollout, in any shard, is longer than `max_tokens`.
        """
        samples = self._samples(advantages)
        count = max(
            (len(split(own, max_tokens, packed=packed)) for own in self._shard_lengths), default=0
        )
        parts = split(
            [sample.length for sample in samples], max_tokens, packed=packed, at_least=count
        )
        return [
            self._tensors([samples[i] for i in part], packed, pad_id, advantages) for part in parts
        ]

    def _samples(self, advantages: str | Estimator | None) -> list[Sample]:
        if isinstance(advantages, str) and advantages not in _BY_NAME:
            raise InvalidRequest(f"no advantages {advantages!r}; there are {', '.join(_BY_NAME)}")
        estimate = _BY_NAME[advantages] if isinstance(advantages, str) else advantages
        return [
            Sample(group, rollout, float(advantage))
            for group in self.groups
            for rollout, advantage in zip(
                group.rollouts,
                estimate(group) if estimate else np.zeros(len(group.rollouts)),
                strict=True,
            )
        ]

    def _tensors(
        self, samples: list[Sample], packed: bool, pad_id: int, advantages: object
    ) -> Tensors:
        like = self.groups[0].rollouts[0] if self.groups else None
        return to_tensors(
            samples, packed=packed, pad_id=pad_id, with_advantages=bool(advantages), like=like
        )
