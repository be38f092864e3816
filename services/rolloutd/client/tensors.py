"""Rollouts as the arrays that a model and a loss take."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np

from rolloutd.core.group import Group, Rollout
from rolloutd.core.packing import NOT_SAMPLED


@dataclass(frozen=True, kw_only=True, eq=False)
class Tensors:
    """Numpy arrays or torch tensors for some rollouts, each after its prompt.

    Per-token arrays are shaped [rollouts, longest] when padded, and [1, total] when packed. Entry t
    of each is about `input_ids[t]`, so it pairs with the logits at t - 1.

    Attributes:
        position_ids: From 0 in each rollout.
        attention_mask: 0 on the padding, which is on the right. None when packed.
        cu_seqlens: Where each rollout starts, and then the total. None when padded.
        loss_mask: 1.0 where the token should be trained on.
        old_logprobs: After temperature, before top-p and top-k. 0 where not sampled.
        model_steps: Of the weights that sampled the token; -1 where none did.
        advantages: The rollout's, on each token to train on. None if none were asked for.
        routed_experts: With two more axes, [layers, top_k]: the experts that took the token.
            They are 0 for a rollout's last token. None unless every rollout has them.
        rewards: One for each rollout; NaN if it was not judged.
        rollout_ids: One for each rollout; 0 in a micro-batch that is only padding.
    """

    input_ids: Any
    position_ids: Any
    attention_mask: Any
    cu_seqlens: Any
    loss_mask: Any
    old_logprobs: Any
    model_steps: Any
    advantages: Any
    routed_experts: Any
    rewards: Any
    rollout_ids: Any

    def to_torch(self, device: Any = "cpu") -> Self:
        """The same as torch tensors on `device`."""
        import torch

        arrays = {field.name: getattr(self, field.name) for field in fields(self)}
        return type(self)(
            **{k: a if a is None else torch.as_tensor(a, device=device) for k, a in arrays.items()}
        )


class Sample(NamedTuple):
    group: Group
    rollout: Rollout
    advantage: float

    @property
    def length(self) -> int:
        return len(self.group.prompt_ids) + len(self.rollout.response_ids)


def to_tensors(
    samples: Sequence[Sample],
    *,
    packed: bool,
    pad_id: int,
    with_advantages: bool,
    like: Rollout | None,
) -> Tensors:
    """With no samples it gives two tokens of padding, so that a model has something to run."""
    samples = samples or [_padding(pad_id, like)]
    lengths = [sample.length for sample in samples]
    starts = np.cumsum([0, *lengths], dtype=np.int32)
    shape = (1, int(starts[-1])) if packed else (len(samples), max(lengths))
    ids, positions, attention = np.full(shape, pad_id, np.int64), *np.zeros((2, *shape), np.int64)
    mask, logprobs, advantages = np.zeros((3, *shape), np.float32)
    steps, experts = np.full(shape, NOT_SAMPLED, np.int32), _room_for_experts(samples, shape)
    for index, (group, rollout, advantage) in enumerate(samples):
        row, start = (0, int(starts[index])) if packed else (index, 0)
        middle, end = start + len(group.prompt_ids), start + lengths[index]
        ids[row, start:middle], ids[row, middle:end] = group.prompt_ids, rollout.response_ids
        positions[row, start:end], attention[row, start:end] = np.arange(end - start), 1
        mask[row, middle:end] = rollout.response_mask
        logprobs[row, middle:end] = rollout.logprobs
        steps[row, middle:end] = rollout.response_model_steps
        advantages[row, middle:end] = advantage * rollout.response_mask
        if experts is not None:
            experts[row, start : end - 1] = rollout.routed_experts
    return Tensors(
        input_ids=ids,
        position_ids=positions,
        attention_mask=None if packed else attention,
        cu_seqlens=starts if packed else None,
        loss_mask=mask,
        old_logprobs=logprobs,
        model_steps=steps,
        advantages=advantages if with_advantages else None,
        routed_experts=experts,
        rewards=np.array([sample.rollout.reward for sample in samples], np.float32),
        rollout_ids=np.array([sample.rollout.rollout_id for sample in samples], np.int64),
    )


def _room_for_experts(samples: Sequence[Sample], shape: tuple[int, int]) -> Any:
    chosen = [s.rollout.routed_experts for s in samples if s.rollout.routed_experts is not None]
    if len(chosen) < len(samples):
        return None
    dtype = np.result_type(*{experts.dtype for experts in chosen})
    # torch can hardly compute with unsigned types wider than a byte.
    return np.zeros((*shape, *chosen[0].shape[1:]), dtype if dtype == np.uint8 else np.int32)


def _padding(pad_id: int, like: Rollout | None) -> Sample:
    token = np.array([pad_id], np.int32)
    experts = None if like is None or like.routed_experts is None else like.routed_experts[:1] * 0
    rollout = Rollout(
        response_ids=token,
        logprobs=np.zeros(1, np.float32),
        model_step=NOT_SAMPLED,
        reward=0,
        routed_experts=experts,
    )
    return Sample(Group(prompt_ids=token, rollouts=[rollout]), rollout, 0)
