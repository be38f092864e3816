"""Rollouts as the arrays that a model and a loss take."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from itertools import takewhile
from typing import Any, Self

import numpy as np

from rolloutd.client.shards import Shard, totals
from rolloutd.core.columns import Columns, filled, joined
from rolloutd.core.group import Group, Rollout
from rolloutd.core.packing import NOT_SAMPLED
from rolloutd.core.ragged import Ragged
from rolloutd.core.runs import Runs
from rolloutd.core.table import Table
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
        old_logprobs: After temperature, and before top-p and top-k unless the token has a
            `sampling_mask`. 0 where not sampled, and NaN
            on the turns of a rollout that was put as messages alone.
        model_steps: Of the weights that sampled the token; -1 where none did.
        advantages: On each token to train on: its own, or its rollout's. None if not asked for.
        routed_experts: With two more axes, [layers, top_k]: the experts that took the token.
            They are 0 for a sequence's last token. None unless every sequence has them.
        rewards: For each sequence, its role's or else its rollout's; NaN if that was not judged.
        roles: For each sequence, whose turns it holds, or "".
        rollout_ids: For each sequence, its rollout's; 0 in a micro-batch that is only padding.
        turn_ids: The place of the token's turn in `rollout.turns`; -1 outside the model's turns.
        columns: Every column of the batch, by name. It is 0 on prompts, on padding, and in a
            sequence that lacks it. A `Ragged` has empty lists there.
        images: For each sequence, its images as they came. `model_inputs` makes their pixels.
        rollout_tokens: For each sequence, the trainable tokens of its role in its whole rollout.
        step_tokens: The trainable tokens of the batch or mini-batch that these are from, on all
            ranks. None if this rank has changed its shard.
        step_rollouts: Its rollouts, likewise.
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
    roles: list[str] = field(default_factory=list)
    rollout_tokens: Any = None
    step_tokens: int | None = None
    step_rollouts: int | None = None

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
            if isinstance(value, Ragged):
                return Ragged(convert(value.values), convert(value.lengths))
            is_plain = isinstance(value, list | int | None)
            return value if is_plain else torch.as_tensor(value, device=device)

        return type(self)(**{f.name: convert(getattr(self, f.name)) for f in fields(self)})


def to_tensors(
    table: Table,
    advantages: Any,
    parts: Iterable[list[int]],
    shard: Shard | None,
    *,
    packed: bool,
    pad_id: int,
) -> list[Tensors]:
    """Each part is some rows of the table. `advantages` is None, or has an entry for each row.

    A part with no rows gets two tokens of padding, so that a model has something to run.
    """
    # Each role has its own count, or a talkative role would drown the others in a rollout's loss.
    owners = table.split_by_role(table.rollout)
    counts = np.bincount(owners, table.trainable_tokens).astype(np.int64)
    step: tuple[int | None, int | None] = int(counts.sum()), len(set(table.rollout))
    if shard:
        step = totals(shard.groups) if step == totals(shard.own) else (None, None)
    kinds, made, every_row = _kinds_of_columns(table), [], list(range(len(owners)))
    for rows in parts:
        own, values = table, advantages
        if not rows:
            own, values = _padding(table, pad_id), None if advantages is None else [0]
        elif rows != every_row:
            own = table.take(rows)
            if advantages is not None:
                values = [advantages[row] for row in rows]
        part = _tensors(own, values, kinds, packed=packed, pad_id=pad_id)
        tokens = counts[owners[rows]] if rows else np.zeros(1, np.int64)
        made.append(
            replace(part, rollout_tokens=tokens, step_tokens=step[0], step_rollouts=step[1])
        )
    return made


def _tensors(
    table: Table, advantages: Any, kinds: Columns, *, packed: bool, pad_id: int
) -> Tensors:
    mask, steps = table.response_mask, table.response_model_steps
    sizes = np.array(table.sizes)
    for name, own in ("response_mask", mask), ("response_model_steps", steps):
        if not np.array_equal(own.sums(1), sizes):
            raise InvalidRequest(f"a sequence's {name} is not as long as its response_ids")
    lengths = np.array(table.lengths)
    edges = np.cumsum(np.append(0, lengths), dtype=np.int32)
    shape = (1, int(edges[-1])) if packed else (len(lengths), int(lengths.max()))
    # These are places in an array whose rows lie end to end.
    starts = edges[:-1] if packed else np.arange(len(lengths)) * shape[1]
    middles, ends = starts + lengths - sizes, starts + lengths
    responses, wholes = _spans(middles, ends), _spans(starts, ends)
    gaps = np.append(middles, shape[0] * shape[1]) - np.append(0, ends)

    def lay(values: Iterable[Any], spans: list[slice], dtype: Any, fill: int = 0) -> Any:
        # Zeros cost nothing until they are written.
        return _laid(np.full(shape, fill, dtype) if fill else np.zeros(shape, dtype), values, spans)

    def expand(runs: Runs, values: Any, dtype: Any, fill: int = 0) -> Any:
        return runs.laid(np.asarray(values, dtype), gaps, fill).reshape(shape)

    def column(name: str, like: Any) -> Any:
        own = [columns[name] for columns in table.columns if name in columns]
        spans = [s for s, columns in zip(responses, table.columns, strict=True) if name in columns]
        if isinstance(like, Ragged):
            counts = lay([one.lengths for one in own], spans, np.int32)
            return Ragged(joined([like, *own]).values, counts)
        return _laid(filled(shape, like), own, spans)

    ids = lay(table.prompt_ids, _spans(starts, middles), np.int64, 0 if packed else pad_id)
    loss_mask, positions = expand(mask, mask.values, np.float32), np.arange(lengths.max())
    if advantages is not None and all(isinstance(own, float) for own in advantages):
        advantages = expand(mask, np.take(advantages, mask.rows) * mask.values, np.float32)
    elif advantages is not None:
        advantages = lay(advantages, responses, np.float32)
        advantages *= loss_mask
    is_one_turn = np.array([turns is None for turns in table.turns])
    turn_ids = expand(mask, np.where(is_one_turn[mask.rows], 0, -1), np.int32, -1)
    for turns, response in zip(table.turns, responses, strict=True):
        for place, turn in turns or ():
            turn_ids.reshape(-1)[response][turn.start : turn.end] = place
    return Tensors(
        input_ids=_laid(ids, table.read("response_ids"), responses),
        position_ids=lay([positions[:length] for length in lengths.tolist()], wholes, np.int64),
        attention_mask=None if packed else lay([1] * len(wholes), wholes, np.int64),
        cu_seqlens=edges if packed else None,
        loss_mask=loss_mask,
        old_logprobs=lay(table.read("logprobs"), responses, np.float32),
        model_steps=expand(steps, steps.values, np.int32, NOT_SAMPLED),
        advantages=advantages,
        routed_experts=_experts(table, shape, wholes),
        rewards=np.array(table.reward, np.float32),
        rollout_ids=np.array(table.rollout_id, np.int64),
        turn_ids=turn_ids,
        columns={name: column(name, like) for name, like in kinds.items()},
        images=table.images,
        roles=table.role,
    )


def _spans(starts: Any, ends: Any) -> list[slice]:
    return list(map(slice, starts.tolist(), ends.tolist()))


def _laid(array: Any, values: Iterable[Any], spans: list[slice]) -> Any:
    flat = array.reshape(-1, *array.shape[2:])
    for own, span in zip(values, spans, strict=True):
        flat[span] = own
    return array


def _experts(table: Table, shape: tuple[int, int], spans: list[slice]) -> Any:
    chosen = list(takewhile(lambda own: own is not None, table.read("routed_experts")))
    if len(chosen) < len(spans):
        return None
    # torch can hardly compute with unsigned types wider than a byte.
    dtype = np.uint8 if all(own.dtype == np.uint8 for own in chosen) else np.int32
    but_last = [slice(span.start, span.stop - 1) for span in spans]
    return _laid(np.zeros((*shape, *chosen[0].shape[1:]), dtype), chosen, but_last)


def _kinds_of_columns(table: Table) -> Columns:
    """An empty column of each one's type and shape, so that all parts of a batch have the same."""

    def entry(column: Any) -> Any:
        return "as lists" if isinstance(column, Ragged) else column.shape[1:]

    kinds: Columns = {}
    for name, own in (pair for columns in table.columns for pair in columns.items()):
        known = kinds.get(name, own[:0])
        if entry(known) != entry(own):
            raise InvalidRequest(
                f"the column {name!r} has entries shaped both {entry(known)} and {entry(own)} in "
                "this batch"
            )
        kinds[name] = known.astype(np.result_type(known.dtype, own.dtype), copy=False)
    return kinds


def _padding(table: Table, pad_id: int) -> Table:
    like = next(table.read("routed_experts"), None)
    rollout = Rollout(
        response_ids=np.array([pad_id]),
        logprobs=np.zeros(1, np.float32),
        model_step=NOT_SAMPLED,
        reward=0,
        routed_experts=None if like is None else like[:1] * 0,
    )
    return Table.of_groups([Group(prompt_ids=rollout.response_ids, rollouts=[rollout])])
