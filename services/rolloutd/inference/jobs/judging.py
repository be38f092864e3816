"""Gives a group's finished rollouts their rewards, and asks the task's filter about the group."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import product

from rolloutd.config.task import Task
from rolloutd.core import limits
from rolloutd.core.columns import SAMPLING_MASK, unpack_columns
from rolloutd.core.group import to_json
from rolloutd.inference import metrics
from rolloutd.inference.rollouts.builder import RolloutBuilder
from rolloutd.inference.sandboxes.lazy import LazySandbox, unless_one_fails
from rolloutd.model.files import DECODED_AT_ONCE, ModelFiles
from rolloutd.plugins.judges.results import Score
from rolloutd.plugins.pool import PluginError, PluginPool
from rolloutd.v1 import rollout_pb2 as pb


class Judging:
    """For one group. `prompt` is that group without its rollouts."""

    def __init__(
        self, task: Task, prompt: pb.Group, model: ModelFiles, plugins: PluginPool
    ) -> None:
        self._task = task
        self._prompt = prompt
        self._model = model
        self._plugins = plugins

    async def score(
        self,
        builders: Sequence[RolloutBuilder],
        workdirs: Mapping[int, str],
        sandboxes: Mapping[int, LazySandbox],
    ) -> None:
        """The folders and the sandboxes are by the rollouts' ids."""
        for builder in builders:
            if not builder.rollout.response:
                texts = [await self._decode(sequence.ids) for sequence in builder.sequences]
                builder.rollout.response = "\n".join(texts)
            take_back_score(builder)
        if not self._task.judge.is_none:
            name, sampled_texts = self._task.name, await self._sampled_texts(builders)
            with metrics.JUDGE_SECONDS.labels(name).time():
                group = self._with(builders)
                if name in self._plugins.judged_in_sandboxes:
                    async with unless_one_fails(sandboxes.values()):
                        scores = await self._plugins.judge(
                            name, group, sampled_texts, workdirs, sandboxes
                        )
                else:
                    scores = await self._plugins.judge(name, group, sampled_texts, workdirs)
            for builder, score in zip(builders, scores, strict=True):
                _give(builder, score)

    async def filter_keeps(self, builders: Sequence[RolloutBuilder]) -> bool:
        return await self._plugins.keep(self._task.name, self._with(builders))

    async def _sampled_texts(self, builders: Sequence[RolloutBuilder]) -> dict[int, str]:
        """For each rollout that holds replies, the model's turns, with a line break between two."""
        texts = {}
        for builder in builders:
            if any(0 in sequence.outline.response_mask.values for sequence in builder.sequences):
                turns = [builder.sequences[i].ids[start:end] for i, start, end in builder.turns]
                texts[builder.rollout.rollout_id] = "\n".join(
                    [await self._decode(turn) for turn in turns]
                )
        return texts

    async def _decode(self, ids: Sequence[int]) -> str:
        decode = self._model.decode
        if len(ids) <= DECODED_AT_ONCE:
            return decode(ids)
        return await asyncio.to_thread(decode, ids)

    def _with(self, builders: Sequence[RolloutBuilder]) -> pb.Group:
        group = deepcopy(self._prompt)
        for builder in builders:
            builder.write(rollout := group.rollouts.add())
            rollout.status = pb.STATUS_COMPLETED
        return group


def take_back_score(builder: RolloutBuilder) -> None:
    """Removes all that a judge gave, from a rollout that is to be judged or run again."""
    rollout = builder.rollout
    if rollout.HasField("reward") and rollout.metadata_json:
        metadata = json.loads(rollout.metadata_json)
        match metadata.pop("judge", None):
            case {"given_columns": [*names]}:
                for sequence, name in product(builder.sequences, names):
                    sequence.drop_column(name)
        rollout.metadata_json = to_json(metadata or None)
    rollout.ClearField("reward")
    rollout.ClearField("reward_parts")
    rollout.ClearField("role_rewards")


def _give(builder: RolloutBuilder, score: Score) -> None:
    rollout, notes = builder.rollout, score.notes
    if score.columns:
        _give_columns(builder, score.columns)
        notes = notes | {"given_columns": list(score.columns)}
    if score.reward is not None:
        rollout.reward = score.reward
    rollout.reward_parts.update(score.parts)
    rollout.role_rewards.update(score.role_rewards)
    if notes:
        metadata = json.loads(rollout.metadata_json or "{}")
        rollout.metadata_json = to_json(metadata | {"judge": notes})


def _give_columns(builder: RolloutBuilder, columns: dict[str, list[bytes]]) -> None:
    if SAMPLING_MASK in columns:
        raise PluginError(f"the column {SAMPLING_MASK!r} is the engine's, so no judge may give it")
    count = max(len(sequence.column_names) for sequence in builder.sequences) + len(columns)
    if count > limits.COLUMNS:
        raise PluginError(
            f"with the judge's, the rollout has {count} columns; the limit is {limits.COLUMNS}"
        )
    for place, sequence in enumerate(builder.sequences):
        own = unpack_columns(pb.Column.FromString(parts[place]) for parts in columns.values())
        for name, values in own.items():
            sequence.set_column(name, values)
