"""A batch, and the ways from it to a gradient."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rolloutd import advantages as estimators
from rolloutd.advantages import Estimator
from rolloutd.client.splitting import split
from rolloutd.client.tensors import Layout, Sample, Tensors, layout_of, samples_of, to_tensors
from rolloutd.core.group import Group
from rolloutd.core.results import BatchStats
from rolloutd.errors import InvalidRequest

_BY_NAME: Mapping[str, Estimator] = {
    name: getattr(estimators, name) for name in ("grpo", "dr_grpo", "rloo", "opo", "reverse_kl")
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
        """All rollouts in order, with a row for each of their sequences.

        Args:
            advantages: "grpo", "dr_grpo", "rloo", "opo", "reverse_kl", a function of a group, or
                None. A function gives each rollout a number, or an array for each sequence.
            pad_id: Any id that the model has. No loss falls on it.
        """
        return to_tensors(*self._samples(advantages, pad_id, packed=False))

    def packed(self, *, advantages: str | Estimator | None = "grpo", pad_id: int = 0) -> Tensors:
        """All rollouts in order, end to end in one row. The arguments are those of `padded`."""
        return to_tensors(*self._samples(advantages, pad_id, packed=True))

    def micro_batches(
        self,
        max_tokens: int,
        *,
        packed: bool = False,
        advantages: str | Estimator | None = "grpo",
        pad_id: int = 0,
    ) -> list[Tensors]:
        """Splits the sequences into parts of at most `max_tokens`, padding included.

        Advantages are those of the whole groups. All shards of a batch give the same number of
        parts, so ranks stay in step: one with too few sequences gets parts that are only padding.

        Raises:
            InvalidRequest: A sequence, in any shard, is longer than `max_tokens`.
        """
        samples, layout = self._samples(advantages, pad_id, packed=packed)
        count = max(
            (len(split(own, max_tokens, packed=packed)) for own in self._shard_lengths), default=0
        )
        parts = split(
            [sample.length for sample in samples], max_tokens, packed=packed, at_least=count
        )
        return [to_tensors([samples[i] for i in part], layout) for part in parts]

    def _samples(
        self, advantages: str | Estimator | None, pad_id: int, *, packed: bool
    ) -> tuple[list[Sample], Layout]:
        if isinstance(advantages, str) and advantages not in _BY_NAME:
            raise InvalidRequest(f"no advantages {advantages!r}; there are {', '.join(_BY_NAME)}")
        estimate = _BY_NAME[advantages] if isinstance(advantages, str) else advantages
        samples = []
        for group in self.groups:
            group._share_prompt()  # A trainer may have changed the prompt, or added a rollout.
            own = estimate(group) if estimate else np.zeros(len(group.rollouts))
            for rollout, advantage in zip(group.rollouts, own, strict=True):
                samples += samples_of(rollout, advantage)
        layout = layout_of(samples, packed=packed, pad_id=pad_id, with_advantages=bool(advantages))
        return samples, layout
