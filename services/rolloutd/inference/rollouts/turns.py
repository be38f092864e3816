"""A rollout's turns, and the sequences that they make once it is known which of them count."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

from rolloutd.core.sequence import TurnSpan
from rolloutd.inference.rollouts.sequence_builder import SequenceBuilder


@dataclass(eq=False)
class RecordedTurn:
    sequence: SequenceBuilder  # In which it is sampled.
    start: int  # In that sequence's response.
    parent: "RecordedTurn | None"  # The turn from whose ids it goes on, in any sequence.
    number: int = -1  # Among the turns that were asked for at the endpoint.
    digest: str = ""  # Of the request that asked for it.
    finish: str = ""  # Empty until it has ended.
    end: int = 0
    is_kept: bool = False  # The agent has been given it.
    is_continued: bool = False  # A turn that is kept goes on from it.
    cause: str = ""  # Why it begins a sequence, if it does.

    @property
    def role(self) -> str:
        return self.sequence.role

    @property
    def length(self) -> int:
        return (self.end if self.finish else len(self.sequence.ids)) - self.start

    @property
    def ids(self) -> "array[int]":
        return self.sequence.ids[self.start : self.start + self.length]

    @property
    def context_start(self) -> int:
        """How many tokens the model had seen when it began."""
        return len(self.sequence.prompt_ids) + self.start

    @property
    def context_end(self) -> int:
        return self.context_start + self.length

    def span_after(self, first: "RecordedTurn", place: int) -> TurnSpan:
        """Where it lies in the final sequence at `place`, which begins with the turn `first`."""
        start = self.context_start - first.context_start
        return TurnSpan(place, start, start + self.length)


def chains_of(kept: Sequence[RecordedTurn]) -> list[list[RecordedTurn]]:
    """The turns of each final sequence. A turn's first child stays in its chain."""
    chains: list[list[RecordedTurn]] = []
    ending_with: dict[RecordedTurn | None, list[RecordedTurn]] = {}
    for turn in kept:
        if not (chain := ending_with.pop(turn.parent, [])):
            chains.append(chain)
        chain.append(turn)
        ending_with[turn] = chain
    return chains


def sequence_of(
    chain: Sequence[RecordedTurn], new_sequence: Callable[[list[int], list[bytes]], SequenceBuilder]
) -> SequenceBuilder:
    """Its prompt is all that the first turn saw, so no earlier turn is trained on twice."""
    first, last = chain[0], chain[-1]
    final = first.sequence
    if first.start or last.sequence is not final or last.end < len(final.ids):
        final = new_sequence(final.context(first.context_start), last.sequence.images)
        for source, turns in groupby(chain, key=lambda turn: turn.sequence):
            final.follow(source, max(turn.context_end for turn in turns))
    final.cause, final.role = first.cause, first.role
    return final
