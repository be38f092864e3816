"""A sequence: what the model saw and wrote in one context. Most rollouts have exactly one."""

from collections.abc import Iterable
from dataclasses import InitVar, dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rolloutd.core import packing
from rolloutd.core.columns import FIELDS, Columns, as_column, pack_columns, unpack_columns
from rolloutd.errors import InvalidRequest
from rolloutd.v1 import rollout_pb2 as pb

UNSET: Any = None

ARRAYS = (*FIELDS, "routed_experts", "columns")
"""The fields that a sequence shares with a rollout of one sequence, here and on the wire."""

WireSequence = pb.Rollout | pb.Sequence


class TurnSpan(NamedTuple):
    """One of the model's turns: `rollout.sequences[sequence].response_ids[start:end]`."""

    sequence: int
    start: int
    end: int


@dataclass(kw_only=True, eq=False)
class Sequence:
    """Exactly what the model saw and wrote in one context. It can be trained on alone.

    An agent that compacts its history, or starts a sub-agent, begins a new sequence. The arrays
    are those of a `Rollout`. To make one for `put_groups`, give `response_ids`, `logprobs`, and
    `model_step` if one set of weights sampled all its tokens.

    Attributes:
        prompt_ids: All that came before the response. Leave it out for the group's prompt.
        response_ids: The model's turns, and whatever came between them.
        logprobs: After temperature, before top-p and top-k.
        response_mask: 1 where the token should be trained on, else 0.
        response_model_steps: The model step of the weights that sampled each token, or -1.
        routed_experts: A row for each token of prompt and response but the last, or None.
        columns: Further arrays by name, each with an entry for every token of the response.
        cause: Why this sequence began, if it could not continue an earlier one.
        images: All that it holds, in order, each encoded as it came. Leave it out if those are
            just the group's.
    """

    prompt_ids: NDArray[np.int32] = field(default=UNSET, repr=False)
    response_ids: NDArray[np.int32] = field(repr=False)
    logprobs: NDArray[np.float32] = field(repr=False)
    response_mask: NDArray[np.int32] = field(default=UNSET, repr=False)
    response_model_steps: NDArray[np.int32] = field(default=UNSET, repr=False)
    routed_experts: NDArray[np.integer[Any]] | None = field(default=None, repr=False)
    columns: Columns = field(default_factory=dict, repr=False)
    cause: str = ""
    images: list[bytes] = field(default_factory=list, repr=False)
    model_step: InitVar[int | None] = None

    def __post_init__(self, model_step: int | None) -> None:
        if self.prompt_ids is not UNSET:
            self.prompt_ids = integers(self.prompt_ids, "prompt_ids")
        complete_arrays(self, model_step)


def complete_arrays(holder: Any, model_step: int | None) -> None:
    """Makes arrays of what a user gave a sequence or a rollout, and fills in the rest."""
    holder.response_ids = integers(holder.response_ids, "response_ids")
    holder.logprobs = np.asarray(holder.logprobs, dtype=np.float32)
    if holder.response_model_steps is UNSET:
        if model_step is None:
            raise InvalidRequest("a rollout needs one of model_step and response_model_steps")
        holder.response_model_steps = np.full(len(holder.response_ids), model_step)
    elif model_step not in (None, only_step([holder])):
        raise InvalidRequest("model_step and response_model_steps disagree; give one of them")
    holder.response_model_steps = integers(holder.response_model_steps, "response_model_steps")
    if holder.response_mask is UNSET:
        holder.response_mask = (holder.response_model_steps != packing.NOT_SAMPLED).astype(np.int32)
    holder.response_mask = integers(holder.response_mask, "response_mask")
    holder.columns = {name: as_column(name, own) for name, own in (holder.columns or {}).items()}


def only_step(sequences: Iterable[Sequence]) -> int | None:
    steps = {step for one in sequences for step in np.unique(one.response_model_steps).tolist()}
    steps.discard(packing.NOT_SAMPLED)
    return steps.pop() if len(steps) == 1 else None


def integers(values: ArrayLike, name: str) -> NDArray[np.int32]:
    """Refuses what a cast would change in silence."""
    array = np.asarray(values)
    if array.ndim == 1 and array.dtype == np.int32:
        return array
    if (
        array.ndim != 1
        or array.dtype.kind not in "biuf"
        or (np.abs(array) >= 2**31).any()
        or (array % 1).any()
    ):
        raise InvalidRequest(f"{name} must be a flat list of 32-bit integers")
    return array.astype(np.int32)


def runs_as_turns(sampled: Iterable[NDArray[np.bool_]]) -> list[TurnSpan]:
    """Takes, for each sequence, which tokens the model wrote. Each run of them is a turn."""
    return [
        TurnSpan(place, start, end)
        for place, own in enumerate(sampled)
        for start, end in np.flatnonzero(np.diff(own, prepend=0, append=0)).reshape(-1, 2).tolist()
    ]


def is_array(value: Any) -> bool:
    """A list, a tuple, or numpy's or torch's array with at least one axis."""
    return isinstance(value, list | tuple) or bool(getattr(value, "shape", ()))


def by_sequence(values: Any, sequences: list[Sequence], what: str) -> list[Any]:
    """Takes an array for each sequence, or the only one's. Each needs an entry for every token."""

    def length(array: Any) -> int | None:
        return len(array) if is_array(array) else None

    lengths = [len(sequence.response_ids) for sequence in sequences]
    if length(values) == len(lengths) and list(map(length, values)) == lengths:
        return list(values)
    if [length(values)] == lengths:
        return [values]
    raise InvalidRequest(
        f"{what} must be an array for each of the rollout's sequences, of the lengths {lengths}"
    )


def wire_sequences(rollout: pb.Rollout) -> list[WireSequence]:
    """The messages that hold the rollout's arrays."""
    return list(rollout.sequences) or [rollout]


def own_prompt(message: WireSequence) -> bytes:
    """Empty if the sequence follows the group's prompt."""
    return message.prompt_ids if isinstance(message, pb.Sequence) else b""


def read_arrays(message: WireSequence, holder: Any) -> None:
    holder.response_ids = packing.unpack_ids(message.response_ids)
    holder.logprobs = packing.unpack_logprobs(message.logprobs)
    holder.response_mask = packing.unpack_runs(message.response_mask)
    holder.response_model_steps = packing.unpack_runs(message.response_model_steps)
    has_experts = message.HasField("routed_experts")
    holder.routed_experts = packing.unpack_experts(message.routed_experts) if has_experts else None
    holder.columns = unpack_columns(columns) if (columns := message.columns) else {}


def read_sequence(message: pb.Sequence) -> Sequence:
    read = object.__new__(Sequence)
    read.prompt_ids = packing.unpack_ids(ids) if (ids := message.prompt_ids) else UNSET
    read.cause, read.images = message.cause, []
    read_arrays(message, read)
    return read


def write_arrays(holder: Any, head: WireSequence) -> list[bytes]:
    """Pieces that join into `head` with these arrays. Protobuf would copy each token thrice."""
    head.response_mask.CopyFrom(packing.pack_runs(holder.response_mask))
    head.response_model_steps.CopyFrom(packing.pack_runs(holder.response_model_steps))
    if holder.routed_experts is not None:
        head.routed_experts.CopyFrom(packing.pack_experts(np.asarray(holder.routed_experts)))
    if holder.columns:
        head.columns.extend(pack_columns(holder.columns))
    ids, logprobs = packing.pack_ids(holder.response_ids), packing.pack_logprobs(holder.logprobs)
    return [
        head.SerializeToString(),
        packing.field_head(pb.Rollout.RESPONSE_IDS_FIELD_NUMBER, len(ids)),
        ids,
        packing.field_head(pb.Rollout.LOGPROBS_FIELD_NUMBER, len(logprobs)),
        logprobs,
    ]
