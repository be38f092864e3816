"""What the sequences of a rollout from outside must be like. Each check raises ValueError."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from rolloutd.core import columns, limits, packing
from rolloutd.core.sequence import SHARED, WireSequence, wire_sequences
from rolloutd.model.files import ModelFiles
from rolloutd.v1 import rollout_pb2 as pb

_UNSIGNED = np.dtype("<u4")
_EXPERT_TYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32")


def check_tokens(rollout: pb.Rollout, prompt_ids: bytes, model: ModelFiles) -> None:
    """It also gives the rollout its shortest form, so that any client reads it if it can."""
    prompt_length = len(prompt_ids) // packing.ID_BYTES
    if rollout.sequences:
        _check_sequences(rollout, prompt_ids, model)
    else:
        _check_arrays(rollout, prompt_length, model)
    if rollout.turns:
        _check_turns(rollout)


def _check_sequences(rollout: pb.Rollout, prompt_ids: bytes, model: ModelFiles) -> None:
    if beside := [f.name for f, _ in rollout.ListFields() if f.name in SHARED]:
        raise ValueError(f"it has sequences, so it takes no {' or '.join(beside)}")
    if (count := len(rollout.sequences)) > limits.SEQUENCES:
        raise ValueError(f"it has {count} sequences, over the limit of {limits.SEQUENCES}")
    for place, sequence in enumerate(rollout.sequences):
        try:
            own = sequence.prompt_ids or prompt_ids
            _check_arrays(sequence, check_ids(own, "prompt_ids", model), model)
        except ValueError as error:
            raise ValueError(f"sequence {place}: {error}") from None
        if own == prompt_ids and not sequence.image_digests:
            sequence.ClearField("prompt_ids")
    if count == 1 and not (only := rollout.sequences[0]).prompt_ids:
        arrays: dict[str, Any] = {f.name: own for f, own in only.ListFields() if f.name in SHARED}
        rollout.MergeFrom(pb.Rollout(**arrays))
        rollout.ClearField("sequences")


def _check_arrays(sequence: WireSequence, prompt_length: int, model: ModelFiles) -> None:
    length = check_ids(sequence.response_ids, "response_ids", model)
    _check_length("logprobs", len(sequence.logprobs) / 4, length)
    _check_runs(sequence, length)
    if sequence.HasField("routed_experts"):
        _check_experts(sequence.routed_experts, rows=prompt_length + length - 1)
    if sequence.columns:
        columns.check_columns(sequence.columns, length)
        masks = (one for one in sequence.columns if one.name == columns.SAMPLING_MASK)
        for mask in columns.unpack_columns(masks).values():
            columns.check_sampling_mask(mask, packing.unpack_ids(sequence.response_ids))
            model.check_ids([int(mask.values.max(initial=0))])


def _check_turns(rollout: pb.Rollout) -> None:
    lengths = [len(one.response_ids) // packing.ID_BYTES for one in wire_sequences(rollout)]
    ends = [0] * len(lengths)
    for place, turn in enumerate(rollout.turns):
        own = turn.sequence
        if not (own < len(lengths) and ends[own] <= turn.start < turn.end <= lengths[own]):
            raise ValueError(
                f"turn {place} must lie inside its sequence's response, after the earlier turns"
            )
        ends[own] = turn.end


def check_ids(data: bytes, name: str, model: ModelFiles) -> int:
    length, extra_bytes = divmod(len(data), packing.ID_BYTES)
    if extra_bytes or not 0 < length <= limits.ROLLOUT_TOKENS:
        raise ValueError(f"{name} must hold 1 to {limits.ROLLOUT_TOKENS} ids of 4 bytes each")
    ids = np.frombuffer(data, _UNSIGNED)  # A negative id reads as a large one.
    if ids.item(ids.argmax()) >= model.vocab_size:  # `max` takes longer to call than to compute.
        model.check_ids(packing.unpack_ids(data).tolist())
    return length


def _check_logprobs(data: bytes) -> None:
    logprobs = packing.unpack_logprobs(data)
    lowest, highest = logprobs.item(logprobs.argmin()), logprobs.item(logprobs.argmax())
    if not -math.inf < lowest <= highest <= 1e-3:  # Rounding can give a little over 0.
        raise ValueError("logprobs must be finite, and not above 0")


def _check_runs(sequence: WireSequence, length: int) -> None:
    steps, mask = sequence.response_model_steps, sequence.response_mask
    if steps.lengths[:] == [length] and mask == _all_ones(length):  # Most sequences are so.
        match steps.values[:]:
            case [step] if 0 <= step < 2**31:
                _check_logprobs(sequence.logprobs)
                return
    step_values = _values(steps, "response_model_steps", length)
    if not packing.NOT_SAMPLED <= min(step_values) <= max(step_values) < 2**31:
        raise ValueError("a model step must be at least 0, or -1 for a token that was not sampled")
    if not mask.lengths:
        mask.lengths.extend(steps.lengths)
        mask.values.extend(int(step != packing.NOT_SAMPLED) for step in step_values)
    if set(_values(mask, "response_mask", length)) - {0} != {1}:
        raise ValueError("response_mask must hold only 0 and 1, and at least one 1")
    if set(step_values) == {packing.NOT_SAMPLED}:  # As `transcripts.py` makes them.
        expected = np.where(packing.unpack_runs(mask), np.nan, 0)
        if np.array_equal(packing.unpack_logprobs(sequence.logprobs), expected, equal_nan=True):
            return
    _check_logprobs(sequence.logprobs)
    if packing.NOT_SAMPLED in step_values:
        unsampled = packing.unpack_runs(steps) == packing.NOT_SAMPLED
        if packing.unpack_runs(mask)[unsampled].any():
            raise ValueError("a token with model step -1 must have mask 0")
        if packing.unpack_logprobs(sequence.logprobs)[unsampled].any():
            raise ValueError("a token with model step -1 must have logprob 0")


@lru_cache(maxsize=4096)
def _all_ones(length: int) -> pb.Runs:
    return pb.Runs(values=[1], lengths=[length])


def _values(runs: pb.Runs, name: str, length: int) -> list[int]:
    values, lengths = runs.values[:], runs.lengths[:]
    if len(values) != len(lengths) or 0 in lengths:
        raise ValueError("runs need as many values as lengths, and no length of 0")
    _check_length(name, sum(lengths), length)
    return values


def _check_length(name: str, own: float, length: int) -> None:
    if own != length:
        raise ValueError(f"{name} has {own:g} entries, but response_ids has {length}")


def _check_experts(experts: pb.RoutedExperts, rows: int) -> None:
    size = np.dtype(experts.dtype).itemsize if experts.dtype in _EXPERT_TYPES else 0
    if not 0 < len(experts.data) == rows * experts.layers * experts.top_k * size:
        raise ValueError(f"routed_experts must be integers shaped [{rows}, layers, top_k]")
