"""The sequences of some groups as one table, which is all that advantages and tensors read.

It holds numpy arrays, since a trainer installs no Arrow. Groups that are still messages go into it
column by column, and never become `Rollout` objects.
"""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from itertools import groupby
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rolloutd.core.columns import Columns
from rolloutd.core.group import Group, read_turns
from rolloutd.core.rewards import filled_in
from rolloutd.core.sequence import (
    READERS,
    TurnSpan,
    prompt_of,
    read_prompts,
    turns_in,
    wire_sequences,
)
from rolloutd.v1 import rollout_pb2 as pb


@dataclass(frozen=True, kw_only=True)
class Table:
    """Each column has an entry for every sequence, in the order of groups and rollouts."""

    group: list[int]  # The place of its group, from 0.
    group_id: list[int]
    rollout: list[int]  # The place of its rollout among those of all groups.
    rollout_id: list[int]
    reward: list[float | None]  # Its role's, or else its rollout's.
    turns: list[list[tuple[int, TurnSpan]]]  # Its own, each with its place among the rollout's.
    # The others are the fields of `Sequence`.
    prompt_ids: list[NDArray[Any]]
    images: list[list[bytes]]
    response_ids: list[NDArray[Any]]
    logprobs: list[NDArray[Any]]
    response_mask: list[NDArray[Any]]
    response_model_steps: list[NDArray[Any]]
    routed_experts: list[NDArray[Any] | None]
    columns: list[Columns]
    cause: list[str]
    role: list[str]

    @classmethod
    def of_groups(cls, groups: Iterable[Group]) -> Self:
        rollouts: list[Any] = []
        sequences, prompts = [], []
        for place, group in enumerate(groups):
            group._share_prompt()  # A trainer may have changed the prompt, or added a rollout.
            for rollout in group.rollouts:
                sequences += (own := rollout.sequences)
                prompts += [(one.prompt_ids, one.images) for one in own]
                head = place, group.group_id, len(rollouts), rollout.rollout_id, rollout.reward
                rollouts.append((head, len(own), rollout._turns, rollout.role_rewards))
        columns = {name: [getattr(one, name) for one in sequences] for name in READERS}
        return cls._of(rollouts, prompts, columns)

    @classmethod
    def of_messages(cls, groups: Iterable[pb.Group]) -> Self:
        rollouts: list[Any] = []
        sequences, prompts = [], []
        for place, group in enumerate(groups):
            of_group = prompt_of(group)
            for rollout in group.rollouts[:]:
                sequences += (own := wire_sequences(rollout))
                prompts += read_prompts(rollout, group, of_group)
                reward = rollout.reward if rollout.HasField("reward") else None
                head = place, group.group_id, len(rollouts), rollout.rollout_id, reward
                rollouts.append((head, len(own), read_turns(rollout), rollout.role_rewards))
        columns = {name: list(map(read, sequences)) for name, read in READERS.items()}
        return cls._of(rollouts, prompts, columns)

    @classmethod
    def _of(cls, rollouts: list[Any], prompts: list[Any], columns: dict[str, Any]) -> Self:
        """Each rollout is its first five columns, its count of sequences, its named turns, and its
        `role_rewards`.
        """
        heads: list[Any] = []
        turns: list[list[tuple[int, TurnSpan]]] = [[] for _ in prompts]
        for head, count, named, _ in rollouts:
            own = slice(len(heads), len(heads) + count)
            heads += [head] * count
            arrays = columns["response_mask"][own], columns["response_model_steps"][own]
            for place, turn in enumerate(turns_in(*arrays) if named is None else named):
                turns[own][turn.sequence].append((place, turn))
        for place, name in enumerate(("group", "group_id", "rollout", "rollout_id", "reward")):
            columns[name] = [head[place] for head in heads]
        if any(one[3] for one in rollouts):
            by_role = _role_rewards(rollouts)
            rows = zip(columns["rollout"], columns["role"], columns["reward"], strict=True)
            columns["reward"] = [by_role[place].get(role, total) for place, role, total in rows]
        prompt_ids, images = [ids for ids, _ in prompts], [own for _, own in prompts]
        return cls(**columns, turns=turns, prompt_ids=prompt_ids, images=images)

    @property
    def lengths(self) -> list[int]:
        """Of each sequence, with its prompt."""
        return [len(a) + len(b) for a, b in zip(self.prompt_ids, self.response_ids, strict=True)]

    def split_by_role(self, places: list[int]) -> NDArray[np.int64]:
        """Takes `group` or `rollout`. Rows get one number if they share that and their role."""
        numbers = np.array(places, np.int64)
        if not any(self.role):
            return numbers
        names, roles = np.unique(self.role, return_inverse=True)
        return numbers * len(names) + roles

    def take(self, rows: list[int]) -> Self:
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        return type(self)(**{name: [own[row] for row in rows] for name, own in columns.items()})


def _role_rewards(rollouts: list[Any]) -> list[Any]:
    groups = (list(own) for _, own in groupby(rollouts, lambda one: one[0][0]))
    filled = (filled_in([one[0][4] for one in own], [one[3] for one in own]) for own in groups)
    return [one for own in filled for one in own]
