"""Rollouts as the arrays that a model and a loss take."""

from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rolloutd.core.columns import Columns, filled
from rolloutd.core.group import Rollout
from rolloutd.core.packing import NOT_SAMPLED
from rolloutd.core.sequence import Sequence, TurnSpan, by_sequence, is_array
from rolloutd.errors import InvalidRequest


@dataclass(frozen=True, kw_only=True, eq=False)
class Tensors:
    """Numpy arrays or torch tensors for some sequences, each with its prompt.

    Most rollouts have one sequence. Per-token arrays are shaped [sequences, longest] when padded,
    and [1, total] when packed. Entry t of each is about `input_ids[t]`, so it pairs with the logits
    at t - 1.

    Attributes:
        position_ids: From 0 in each sequence.
        attention_mask: 0 on the padding, which is on the right. None when packed.
        cu_seqlens: Where each sequence starts, and then the total. None when padded.
        loss_mask: 1.0 where the token should be trained on.
        old_logprobs: After temperature, before top-p and top-k. 0 where not sampled.
        model_steps: Of the weights that sampled the token; -1 where none did.
        advantages: On each token to train on: its own, or its rollout's. None if not asked for.
        routed_experts: With two more axes, [layers, top_k]: the experts that took the token.
            They are 0 for a sequence's last token. None unless every sequence has them.
        rewards: For each sequence, its rollout's; NaN if that was not judged.
        rollout_ids: For each sequence, its rollout's; 0 in a micro-batch that is only padding.
        turn_ids: The place of the token's turn in `rollout.turns`; -1 outside the model's turns.
        columns: Every column of the batch, by name. It is 0 on prompts, on padding, and in a
            sequence that lacks it.
        images: For each sequence, its images as they came. `model_inputs` makes their pixels.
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
    turn_ids: Any = None
    columns: dict[str, Any] = field(default_factory=dict)
    images: list[list[bytes]] = field(default_factory=list, repr=False)

    def model_inputs(self, processor: Any, device: Any = "cpu") -> dict[str, Any]:
        """What a Hugging Face model's forward pass takes, with the pixels of the images.

        Args:
            processor: The model's own, from `AutoProcessor`. With no images, None will do.
            device: Where the torch tensors go.

        Raises:
            InvalidRequest: The tensors are packed, or the processor makes other tokens of an image
                than the run's did.
        """
        from rolloutd.model.pixels import model_inputs

        if self.attention_mask is None:
            raise InvalidRequest("model_inputs needs padded tensors, and these are packed")
        return model_inputs(self.input_ids, self.attention_mask, self.images, processor, device)

    def to_torch(self, device: Any = "cpu") -> Self:
        """The same as torch tensors on `device`."""
        import torch

        def convert(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: convert(own) for name, own in value.items()}
            return (
                value if isinstance(value, list | None) else torch.as_tensor(value, device=device)
            )

        return type(self)(**{f.name: convert(getattr(self, f.name, None)) for f in fields(self)})


class Sample(NamedTuple):
    """One sequence of a rollout."""

    rollout: Rollout
    sequence: Sequence
    turns: list[tuple[int, TurnSpan]]  # Its own, each with its place among the rollout's.
    advantage: float | NDArray[np.float32]  # For all its tokens, or for each.

    @property
    def length(self) -> int:
        return len(self.sequence.prompt_ids) + len(self.sequence.response_ids)


def samples_of(rollout: Rollout, advantage: Any) -> list[Sample]:
    sequences = rollout.sequences
    samples = [
        Sample(rollout, sequence, [], own)
        for sequence, own in zip(sequences, _advantages(advantage, sequences), strict=True)
    ]
    for place, turn in enumerate(rollout.turns):
        samples[turn.sequence].turns.append((place, turn))
    return samples


def _advantages(given: Any, sequences: list[Sequence]) -> list[Any]:
    if getattr(given, "shape", None) == (1,):  # A row of a result with the shape [rollouts, 1].
        given = given[0]
    if not is_array(given):
        return [float(given)] * len(sequences)
    what = "an advantage that is not a number"
    arrays = [np.array(own, np.float32) for own in by_sequence(given, sequences, what)]
    for own, sequence in zip(arrays, sequences, strict=True):
        own[sequence.response_mask == 0] = 0
        if own.ndim > 1 or not np.isfinite(own).all():
            raise InvalidRequest("an advantage must be one finite number for each trainable token")
    return arrays


class Layout(NamedTuple):
    """What all parts of one batch have in common."""

    packed: bool
    pad_id: int
    with_advantages: bool
    first: Sequence | None  # Padding gets routed experts if this has them.
    columns: Columns  # An empty array of each one's type and shape.


def layout_of(samples: list[Sample], *, packed: bool, pad_id: int, with_advantages: bool) -> Layout:
    columns: Columns = {}
    for sample in samples:
        for name, own in sample.sequence.columns.items():
            known = columns.get(name, own[:0])
            if known.shape[1:] != own.shape[1:]:
                raise InvalidRequest(
                    f"the column {name!r} has entries shaped both {known.shape[1:]} and "
                    f"{own.shape[1:]} in this batch"
                )
            columns[name] = known.astype(np.result_type(known, own), copy=False)
    first = samples[0].sequence if samples else None
    return Layout(packed, pad_id, with_advantages, first, columns)


def to_tensors(samples: list[Sample], layout: Layout) -> Tensors:
    """With no samples it gives two tokens of padding, so that a model has something to run."""
    samples, packed = samples or [_padding(layout)], layout.packed
    lengths = [sample.length for sample in samples]
    starts = np.cumsum([0, *lengths], dtype=np.int32)
    shape = (1, int(starts[-1])) if packed else (len(samples), max(lengths))
    ids = np.full(shape, layout.pad_id, np.int64)
    positions, attention = np.zeros((2, *shape), np.int64)
    mask, logprobs, advantages = np.zeros((3, *shape), np.float32)
    steps, turn_ids = np.full(shape, NOT_SAMPLED, np.int32), np.full(shape, -1, np.int32)
    experts = _room_for_experts(samples, shape)
    columns = {name: filled(name, shape, like) for name, like in layout.columns.items()}
    for index, (_, sequence, turns, advantage) in enumerate(samples):
        row, start = (0, int(starts[index])) if packed else (index, 0)
        middle, end = start + len(sequence.prompt_ids), start + lengths[index]
        ids[row, start:middle], ids[row, middle:end] = sequence.prompt_ids, sequence.response_ids
        positions[row, start:end], attention[row, start:end] = np.arange(end - start), 1
        mask[row, middle:end] = sequence.response_mask
        logprobs[row, middle:end] = sequence.logprobs
        steps[row, middle:end] = sequence.response_model_steps
        advantages[row, middle:end] = advantage * sequence.response_mask
        for place, turn in turns:
            turn_ids[row, middle:end][turn.start : turn.end] = place
        for name, values in sequence.columns.items():
            columns[name][row, middle:end] = values
        if experts is not None:
            experts[row, start : end - 1] = sequence.routed_experts
    return Tensors(
        input_ids=ids,
        position_ids=positions,
        attention_mask=None if packed else attention,
        cu_seqlens=starts if packed else None,
        loss_mask=mask,
        old_logprobs=logprobs,
        model_steps=steps,
        advantages=advantages if layout.with_advantages else None,
        routed_experts=experts,
        rewards=np.array([sample.rollout.reward for sample in samples], np.float32),
        rollout_ids=np.array([sample.rollout.rollout_id for sample in samples], np.int64),
        turn_ids=turn_ids,
        columns=columns,
        images=[sample.sequence.images for sample in samples],
    )


def _room_for_experts(samples: list[Sample], shape: tuple[int, int]) -> Any:
    chosen = [s.sequence.routed_experts for s in samples if s.sequence.routed_experts is not None]
    if len(chosen) < len(samples):
        return None
    dtype = np.result_type(*{experts.dtype for experts in chosen})
    # torch can hardly compute with unsigned types wider than a byte.
    return np.zeros((*shape, *chosen[0].shape[1:]), dtype if dtype == np.uint8 else np.int32)


def _padding(layout: Layout) -> Sample:
    token = np.array([layout.pad_id], np.int32)
    like = layout.first.routed_experts if layout.first else None
    sequence = Sequence(
        prompt_ids=token,
        response_ids=token,
        logprobs=np.zeros(1, np.float32),
        model_step=NOT_SAMPLED,
        routed_experts=None if like is None else like[:1] * 0,
    )
    return Sample(Rollout(sequences=[sequence], reward=0), sequence, [], 0)
