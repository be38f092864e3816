"""What each rank knows of the other ranks' groups. All know the same, so they need not talk."""

from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple, Self

from rolloutd.core.packing import unpack_ids
from rolloutd.v1 import buffer_pb2 as pb


class Outline(NamedTuple):
    """A group as it was delivered."""

    rank: int
    lengths: list[int]  # Of its sequences, with their prompts.
    rollouts: int
    trainable_tokens: int


@dataclass(frozen=True)
class Shard:
    rank: int
    groups: list[Outline]  # Those of all ranks, in the order of the whole batch.

    @classmethod
    def of(cls, rank: int, messages: list[pb.ShardLengths]) -> Self:
        joined: dict[int, pb.ShardLengths] = {}
        for message in messages:
            own = joined.setdefault(message.rank, pb.ShardLengths())
            own.lengths += message.lengths
            own.groups += message.groups
        by_place = {}
        for owner, own in joined.items():
            lengths = iter(unpack_ids(own.lengths).tolist())
            for place, sequences, *counts in unpack_ids(own.groups).reshape(-1, 4).tolist():
                by_place[place] = Outline(owner, list(islice(lengths, sequences)), *counts)
        return cls(rank, [by_place[place] for place in sorted(by_place)])

    @property
    def own(self) -> list[Outline]:
        return [group for group in self.groups if group.rank == self.rank]

    def lengths_by_rank(self) -> dict[int, list[int]]:
        lengths: dict[int, list[int]] = {self.rank: []}
        for group in self.groups:
            lengths.setdefault(group.rank, []).extend(group.lengths)
        return lengths

    def dealt(self, index: int, count: int) -> tuple[Self, list[int]]:
        """Every `count`-th group from `index`, and the places of this rank's among its own."""
        places = [place for place, group in enumerate(self.groups) if group.rank == self.rank]
        kept = [own for own, place in enumerate(places) if place % count == index]
        return replace(self, groups=self.groups[index::count]), kept


def totals(groups: list[Outline]) -> tuple[int, int]:
    """Their trainable tokens and their rollouts."""
    return sum(one.trainable_tokens for one in groups), sum(one.rollouts for one in groups)
