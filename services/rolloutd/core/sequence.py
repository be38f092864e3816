"""A sequence: what the model saw and wrote in one context. Most rollouts have exactly one."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import InitVar, dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rolloutd.core import packing
from rolloutd.core.columns import FIELDS, Columns, as_column, pack_columns, unpack_columns
from rolloutd.core.images import by_digest
from rolloutd.errors import InvalidRequest
from rolloutd.v1 import rollout_pb2 as pb

UNSET: Any = None

ARRAYS = (*FIELDS, "routed_experts", "columns")
"""The fields of a sequence for which a rollout of one sequence has shortcuts."""

_OF_A_ROLLOUT = pb.Rollout.DESCRIPTOR.fields_by_name
SHARED = tuple(name for name in pb.Sequence.DESCRIPTOR.fields_by_name if name in _OF_A_ROLLOUT)
"""The fields that a rollout of one sequence holds itself on the wire."""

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
        logprobs: After temperature. Before top-p and top-k, unless there is a `sampling_mask`.
        response_mask: 1 where the token should be trained on, else 0.
        response_model_steps: The model step of the weights that sampled each token, or -1.
        routed_experts: A row for each token of prompt and response but the last, or None.
        columns: Further arrays by name, each with an entry for every token of the response.
        cause: Why this sequence began, if it could not continue an earlier one.
        role: Whose turns it holds, where several roles take part in a rollout. Otherwise "".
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
    role: str = ""
    images: list[bytes] = field(default_factory=list, repr=False)
    model_step: InitVar[int | None] = None

    def __post_init__(self, model_step: int | None) -> None:
        if self.prompt_ids is not UNSET:
            self.prompt_ids = integers(self.prompt_ids, "prompt_ids")
        self.response_ids = integers(self.response_ids, "response_ids")
        self.logprobs = np.asarray(self.logprobs, dtype=np.float32)
        if self.response_model_steps is UNSET:
            if model_step is None:
                raise InvalidRequest("a rollout needs one of model_step and response_model_steps")
            self.response_model_steps = np.full(len(self.response_ids), model_step)
        elif model_step not in (None, only_step([self])):
            raise InvalidRequest("model_step and response_model_steps disagree; give one of them")
        self.response_model_steps = integers(self.response_model_steps, "response_model_steps")
        if self.response_mask is UNSET:
            self.response_mask = (self.response_model_steps != packing.NOT_SAMPLED).astype(np.int32)
        self.response_mask = integers(self.response_mask, "response_mask")
        self.columns = {name: as_column(name, own) for name, own in (self.columns or {}).items()}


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


def by_the_model(mask: NDArray[np.int32], model_steps: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Which tokens the model wrote.

    An outside producer may give a tool's tokens a model step, and mark them by the mask alone. But
    the mask also hides stale tokens, which come before all that can be trained on.
    """
    is_stale = np.cumsum(mask) == 0
    own: NDArray[np.bool_] = (mask == 1) | (is_stale & (model_steps != packing.NOT_SAMPLED))
    return own


def turns_in(masks: list[Any], model_steps: list[Any]) -> list[TurnSpan]:
    """The turns of a rollout that names none, from the arrays of each of its sequences."""
    mask, steps = np.asarray(masks[0]), np.asarray(model_steps[0])
    # Most rollouts are one turn, which this finds ten times as fast.
    if len(masks) == 1 and 0 < np.count_nonzero(mask) == len(mask) and steps[steps.argmin()] >= 0:
        return [TurnSpan(0, 0, len(mask))]
    return runs_as_turns(map(by_the_model, masks, model_steps))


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
    return list(own) if (own := rollout.sequences) else [rollout]


def own_prompt(message: WireSequence) -> bytes:
    """Empty if the sequence follows the group's prompt."""
    return message.prompt_ids if isinstance(message, pb.Sequence) else b""


READERS: Mapping[str, Callable[[WireSequence], Any]] = {
    "response_ids": lambda one: packing.unpack_ids(one.response_ids),
    "logprobs": lambda one: packing.unpack_logprobs(one.logprobs),
    "response_mask": lambda one: packing.unpack_runs(one.response_mask),
    "response_model_steps": lambda one: packing.unpack_runs(one.response_model_steps),
    "routed_experts": lambda one: (
        packing.unpack_experts(one.routed_experts) if one.HasField("routed_experts") else None
    ),
    "columns": lambda one: unpack_columns(columns) if (columns := one.columns) else {},
    "cause": lambda one: one.cause if isinstance(one, pb.Sequence) else "",
    "role": lambda one: one.role,
}
"""Each field of a `Sequence` that its message alone gives. `read_prompts` gives the others."""


class Prompt(NamedTuple):
    """What a sequence begins with."""

    ids: NDArray[np.int32]
    images: list[bytes]  # All that the sequence holds.


def read_prompts(rollout: pb.Rollout, group: pb.Group, of_group: Prompt) -> list[Prompt]:
    """One for each of the rollout's sequences. They share the bytes of their images."""
    if not (rollout.sequences or rollout.image_digests):
        return [of_group]
    digests = (image.digest for image in group.images)
    known = dict(zip(digests, of_group.images, strict=True)) | by_digest(rollout.images)
    prompts = []
    for one in wire_sequences(rollout):
        images = [known[digest] for digest in one.image_digests]
        if ids := own_prompt(one):
            prompts.append(Prompt(packing.unpack_ids(ids), images))
        else:
            prompts.append(Prompt(of_group.ids, of_group.images + images) if images else of_group)
    return prompts


def prompt_of(group: pb.Group) -> Prompt:
    return Prompt(packing.unpack_ids(group.prompt_ids), [image.data for image in group.images])


def write_sequence(sequence: Sequence, head: WireSequence) -> list[bytes]:
    """Pieces that join into `head` with these arrays. Protobuf would copy each token thrice."""
    head.role = sequence.role
    if sequence.routed_experts is not None:
        head.routed_experts.CopyFrom(packing.pack_experts(np.asarray(sequence.routed_experts)))
    if sequence.columns:
        head.columns.extend(pack_columns(sequence.columns))
    ids = packing.pack_ids(sequence.response_ids)
    logprobs = packing.pack_logprobs(sequence.logprobs)
    mask = packing.serialized_runs(sequence.response_mask)
    steps = packing.serialized_runs(sequence.response_model_steps)
    return [
        head.SerializeToString(),
        *(packing.field_head(pb.Sequence.RESPONSE_IDS_FIELD_NUMBER, len(ids)), ids),
        *(packing.field_head(pb.Sequence.LOGPROBS_FIELD_NUMBER, len(logprobs)), logprobs),
        packing.field_head(pb.Sequence.RESPONSE_MASK_FIELD_NUMBER, len(mask)) + mask,
        packing.field_head(pb.Sequence.RESPONSE_MODEL_STEPS_FIELD_NUMBER, len(steps)) + steps,
    ]
