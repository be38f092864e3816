"""The sequences of some groups as one table, which is all that advantages and tensors read.

It holds numpy arrays, since a trainer installs no Arrow. Groups that are still messages go into it
column by column, and never become `Rollout` objects.
"""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, Self

from numpy.typing import NDArray

from rolloutd.core.columns import Columns
from rolloutd.core.group import Group, read_turns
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
    reward: list[float | None]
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
                rollouts.append((head, len(own), rollout._turns))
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
                rollouts.append((head, len(own), read_turns(rollout)))
        columns = {name: list(map(read, sequences)) for name, read in READERS.items()}
        return cls._of(rollouts, prompts, columns)

    @classmethod
    def _of(cls, rollouts: list[Any], prompts: list[Any], columns: dict[str, Any]) -> Self:
        """Each rollout is its first five columns, its number of sequences, and its named turns."""
        heads: list[Any] = []
        turns: list[list[tuple[int, TurnSpan]]] = [[] for _ in prompts]
        for head, count, named in rollouts:
            own = slice(len(heads), len(heads) + count)
            heads += [head] * count
            arrays = columns["response_mask"][own], columns["response_model_steps"][own]
            for place, turn in enumerate(turns_in(*arrays) if named is None else named):
                turns[own][turn.sequence].append((place, turn))
        for place, name in enumerate(("group", "group_id", "rollout", "rollout_id", "reward")):
            columns[name] = [head[place] for head in heads]
        prompt_ids, images = [ids for ids, _ in prompts], [own for _, own in prompts]
        return cls(**columns, turns=turns, prompt_ids=prompt_ids, images=images)

    @property
    def lengths(self) -> list[int]:
        """Of each sequence, with its prompt."""
        return [len(a) + len(b) for a, b in zip(self.prompt_ids, self.response_ids, strict=True)]

    def take(self, rows: list[int]) -> Self:
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        return type(self)(**{name: [own[row] for row in rows] for name, own in columns.items()})
