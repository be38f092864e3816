"""A rollout as it is stored, and as it travels between the services: bytes in small pieces.

The bytes are a serialized Rollout, and then the serialized Deltas that it gained while it ran.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import mul
from typing import NamedTuple

import numpy as np

from rolloutd.core import packing
from rolloutd.core.sequence import WireSequence
from rolloutd.v1 import rollout_pb2 as pb
from rolloutd.v1 import worker_pb2

PROTOCOL = 4
"""The version of the stream between the services."""

PIECE_BYTES = 1 << 20


class TokenCounts(NamedTuple):
    tokens: int
    oldest_step: int | None  # The model steps of the sampled tokens.
    newest_step: int | None
    trainable: dict[int, int]  # By model step: its tokens with mask 1.
    turns: int  # The runs of tokens with mask 1, and at least 1.


def count_tokens(sequences: Sequence[WireSequence]) -> TokenCounts:
    """It reads only their masks and model steps."""
    if len(sequences) == 1 and sequences[0].response_mask.values[:] == [1]:
        runs = sequences[0].response_model_steps
        if len(steps := runs.values[:]) == 1 and steps[0] >= 0:  # Most rollouts are so.
            return TokenCounts(tokens := runs.lengths[0], steps[0], steps[0], {steps[0]: tokens}, 1)
    tokens, turns, sampled = 0, 0, set()
    trainable: dict[int, int] = {}
    for sequence in sequences:
        runs, mask = sequence.response_model_steps, sequence.response_mask
        steps, lengths = runs.values[:], runs.lengths[:]
        counts: Iterable[tuple[int, int]] = zip(steps, lengths, strict=True)
        if 0 in mask.values[:]:
            counts = [pair for pair in zip(steps, _kept_in(lengths, mask), strict=True) if pair[1]]
        for step, count in counts:
            trainable[step] = trainable.get(step, 0) + count
        tokens += sum(lengths)
        turns += sum(value for value, _ in groupby(mask.values))
        sampled.update(steps)
    sampled.discard(packing.NOT_SAMPLED)
    oldest, newest = min(sampled, default=None), max(sampled, default=None)
    return TokenCounts(tokens, oldest, newest, trainable, turns or 1)


def _kept_in(lengths: Sequence[int], mask: pb.Runs) -> list[int]:
    """How many tokens have mask 1 in each stretch of these lengths. It unpacks no runs."""
    ends = np.cumsum([0, *mask.lengths])
    kept_by_then = np.cumsum([0, *map(mul, mask.values, mask.lengths)])
    kept: list[int] = (
        np.diff(np.interp(np.cumsum([0, *lengths]), ends, kept_by_then)).astype(int).tolist()
    )
    return kept


def add_counts(parts: Sequence[TokenCounts]) -> TokenCounts:
    """As `count_tokens` of all the sequences that were counted for `parts`."""
    if len(parts) == 1:
        return parts[0]
    trainable: dict[int, int] = {}
    for part in parts:
        for step, count in part.trainable.items():
            trainable[step] = trainable.get(step, 0) + count
    return TokenCounts(
        sum([part.tokens for part in parts]),
        min([part.oldest_step for part in parts if part.oldest_step is not None], default=None),
        max([part.newest_step for part in parts if part.newest_step is not None], default=None),
        trainable,
        sum([part.turns for part in parts if part.trainable]) or 1,
    )


def is_truncated(rollout: pb.Rollout) -> bool:
    """Whether it finished by running into a limit."""
    return rollout.finish_reason not in (pb.FINISH_REASON_UNSPECIFIED, pb.FINISH_REASON_STOP)


def role_names(roles: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(roles) - {""}))


def cause_names(causes: Iterable[str]) -> tuple[str, ...]:
    return tuple([cause.partition(":")[0][:40] for cause in causes if cause])


def in_pieces(parts: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, in pieces of `PIECE_BYTES` and a last one that may be shorter."""
    waiting: list[memoryview] = []
    room = PIECE_BYTES
    for part in parts:
        rest = memoryview(part)
        while len(rest) > room:
            yield b"".join([*waiting, rest[:room]])
            rest, waiting, room = rest[room:], [], PIECE_BYTES
        waiting.append(rest)
        room -= len(rest)
    if room < PIECE_BYTES:
        yield b"".join(waiting)


def split(data: bytes) -> list[bytes]:
    if 0 < len(data) <= PIECE_BYTES:
        return [data]
    return [data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES)]


def piece_names(name: str | None, more: int) -> list[str]:
    """The names of a rollout's first piece, and of so many after it."""
    return [name, *[f"{name}+{number}" for number in range(more)]] if name else []


def read_stored(pieces: Iterable[bytes], delta_size: int) -> pb.Rollout:
    data = b"".join(pieces)
    end = len(data) - delta_size
    rollout = pb.Rollout.FromString(data[:end])
    if deltas := worker_pb2.Deltas.FromString(data[end:]).deltas:
        add_deltas(rollout, deltas)
    return rollout


def add_deltas(rollout: pb.Rollout, deltas: Sequence[pb.Rollout]) -> None:
    for delta in deltas:
        rollout.journal.extend(delta.journal)
        rollout.images.extend(delta.images)
        for begun in delta.sequences[len(rollout.sequences) :]:
            empty = [pb.Column(name=c.name, dtype=c.dtype, shape=c.shape) for c in begun.columns]
            rollout.sequences.add(
                prompt_ids=begun.prompt_ids, cause=begun.cause, role=begun.role, columns=empty
            )
    _extend(rollout, deltas)
    for place, sequence in enumerate(rollout.sequences):
        _extend(sequence, [d.sequences[place] for d in deltas if place < len(d.sequences)])


def _extend(whole: WireSequence, deltas: Sequence[WireSequence]) -> None:
    parts = [whole, *deltas]
    whole.response_ids = b"".join([part.response_ids for part in parts])
    whole.logprobs = b"".join([part.logprobs for part in parts])
    for delta in deltas:
        whole.image_digests.extend(delta.image_digests)
        if delta.response_ids:
            whole.response_mask.MergeFrom(delta.response_mask)
            whole.response_model_steps.MergeFrom(delta.response_model_steps)
    for place, column in enumerate(whole.columns):  # A delta has the same, in the same order.
        column.data = b"".join([part.columns[place].data for part in parts])
        if any(part.columns[place].HasField("lengths") for part in parts):
            column.lengths = b"".join([part.columns[place].lengths for part in parts])
    if experts := [part.routed_experts for part in parts if part.HasField("routed_experts")]:
        rows = np.concatenate([packing.unpack_experts(own) for own in experts])
        whole.routed_experts.CopyFrom(packing.pack_experts(rows))
