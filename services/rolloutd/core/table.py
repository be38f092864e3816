"""The sequences of some groups as one table, which is all that advantages and tensors read.

It holds numpy arrays, since a trainer installs no Arrow. Groups that are still messages go into it
column by column, and never become `Rollout` objects.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import chain, islice
from operator import attrgetter
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rolloutd.core.columns import Columns
from rolloutd.core.group import Group, read_turns
from rolloutd.core.packing import ID_BYTES
from rolloutd.core.rewards import filled_in
from rolloutd.core.runs import Runs
from rolloutd.core.sequence import (
    READERS,
    TurnSpan,
    WireSequence,
    prompt_of,
    read_prompts,
    turns_in,
    wire_sequences,
)
from rolloutd.v1 import rollout_pb2 as pb

Turns = list[tuple[int, TurnSpan]]


@dataclass(frozen=True, kw_only=True)
class Table:
    """Each column has an entry for every sequence, in the order of groups and rollouts."""

    group: list[int]  # The place of its group, from 0.
    group_id: list[int]
    rollout: list[int]  # The place of its rollout among those of all groups.
    rollout_id: list[int]
    reward: list[float | None]  # Its role's, or else its rollout's.
    # Its own, each with its place among the rollout's. None if it is the rollout's one turn.
    turns: list[Turns | None]
    sequences: list[Any]  # Each a `Sequence`, or its message.
    sizes: list[int]  # Of the responses.
    # The others are fields of `Sequence`. `read` gives the rest.
    prompt_ids: list[NDArray[Any]]
    images: list[list[bytes]]
    response_mask: Runs
    response_model_steps: Runs
    columns: list[Columns]
    role: list[str]

    @classmethod
    def of_groups(cls, groups: Sequence[Group]) -> Self:
        for group in groups:
            group._share_prompt()  # A trainer may have changed the prompt, or added a rollout.
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        sequences = [one for rollout in rollouts for one in rollout.sequences]
        columns: dict[str, Any] = {
            name: [getattr(one, name) for one in sequences]
            for name in ("prompt_ids", "images", "columns", "role")
        }
        columns |= {"sequences": sequences, "sizes": [len(one.response_ids) for one in sequences]}
        for name in "response_mask", "response_model_steps":
            columns[name] = Runs.of_arrays([getattr(one, name) for one in sequences])
        counts = [len(rollout.sequences) for rollout in rollouts]
        rewards, turns = [one.reward for one in rollouts], [one._turns for one in rollouts]
        return cls._of(groups, rollouts, counts, rewards, turns, columns)

    @classmethod
    def of_messages(cls, groups: Sequence[pb.Group]) -> Self:
        """It visits each message once, as they lie far apart in memory."""
        rollouts: list[pb.Rollout] = []
        sequences: list[WireSequence] = []
        prompts, counts, rewards, turns = [], [], [], []
        sizes, masks, steps, named, roles = [], [], [], [], []
        for group in groups:
            of_group = prompt_of(group)
            rollouts += (own := group.rollouts[:])
            for rollout in own:
                sequences += (found := wire_sequences(rollout))
                prompts += read_prompts(rollout, group, of_group)
                counts.append(len(found))
                rewards.append(rollout.reward if rollout.HasField("reward") else None)
                turns.append(read_turns(rollout))
                for one in found:
                    sizes.append(len(one.response_ids) // ID_BYTES)
                    masks.append(one.response_mask.SerializeToString())
                    steps.append(one.response_model_steps.SerializeToString())
                    named.append(READERS["columns"](one))
                    roles.append(one.role)
        columns = {
            "sequences": sequences,
            "sizes": sizes,
            "prompt_ids": [prompt.ids for prompt in prompts],
            "images": [prompt.images for prompt in prompts],
            "response_mask": Runs.of_serialized(masks, sizes),
            "response_model_steps": Runs.of_serialized(steps, sizes),
            "columns": named,
            "role": roles,
        }
        return cls._of(groups, rollouts, counts, rewards, turns, columns)

    @classmethod
    def _of(
        cls,
        groups: Sequence[Group | pb.Group],
        rollouts: Sequence[Any],
        counts: list[int],
        rewards: list[float | None],
        turns: list[list[TurnSpan] | None],
        columns: dict[str, Any],
    ) -> Self:
        """`counts` of sequences, `rewards` and named `turns` have an entry for each rollout."""
        sizes = [len(group.rollouts) for group in groups]
        rollout = np.arange(len(rollouts)).repeat(counts).tolist()
        group = np.arange(len(groups)).repeat(sizes)[rollout].tolist()
        group_ids, reward = [one.group_id for one in groups], [rewards[own] for own in rollout]
        if any(columns["role"]):
            pairs = zip(rewards, [one.role_rewards for one in rollouts], strict=True)
            filled = (filled_in(*zip(*islice(pairs, size), strict=True)) for size in sizes if size)
            by_role = list(chain.from_iterable(filled))
            rows = zip(rollout, columns["role"], strict=True)
            reward = [by_role[own].get(role, rewards[own]) for own, role in rows]
        return cls(
            **columns,
            group=group,
            group_id=[group_ids[own] for own in group],
            rollout=rollout,
            rollout_id=[rollouts[own].rollout_id for own in rollout],
            reward=reward,
            turns=_turns(counts, turns, columns["response_mask"], columns["response_model_steps"]),
        )

    @property
    def lengths(self) -> list[int]:
        """Of each sequence, with its prompt."""
        return [len(ids) + size for ids, size in zip(self.prompt_ids, self.sizes, strict=True)]

    def read(self, name: str) -> Iterator[Any]:
        """A field of each sequence. Reading a message's tokens copies them, so none are kept."""
        are_messages = any(isinstance(one, WireSequence) for one in self.sequences[:1])
        return map(READERS[name] if are_messages else attrgetter(name), self.sequences)

    @property
    def trainable_tokens(self) -> NDArray[np.int64]:
        return self.response_mask.sums(self.response_mask.values != 0)

    def split_by_role(self, places: list[int]) -> NDArray[np.int64]:
        """Takes `group` or `rollout`. Rows get one number if they share that and their role."""
        numbers = np.array(places, np.int64)
        if not any(self.role):
            return numbers
        names, roles = np.unique(self.role, return_inverse=True)
        return numbers * len(names) + roles

    def take(self, rows: list[int]) -> Self:
        def taken(column: Any) -> Any:
            return column.take(rows) if isinstance(column, Runs) else [column[row] for row in rows]

        return type(self)(**{one.name: taken(getattr(self, one.name)) for one in fields(self)})


def _turns(
    counts: list[int], named: list[list[TurnSpan] | None], mask: Runs, steps: Runs
) -> list[Turns | None]:
    turns: list[Turns | None] = []
    is_all_trainable = (mask.sums(mask.values != 0) == mask.sizes).tolist()
    for count, spans in zip(counts, named, strict=True):
        if spans is None and count == 1 and is_all_trainable[len(turns)]:  # Most rollouts are so.
            turns.append(None)
            continue
        rows = slice(len(turns), len(turns) + count)
        own: list[Turns] = [[] for _ in range(count)]
        if spans is None:
            spans = turns_in(mask.arrays[rows], steps.arrays[rows])
        for place, turn in enumerate(spans):
            own[turn.sequence].append((place, turn))
        turns += own
    return turns
