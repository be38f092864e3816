"""Gives a group's finished rollouts their rewards, and asks the task's filter about the group."""

import asyncio
import json
from collections.abc import Sequence
from copy import deepcopy

from rolloutd.config.task import Task
from rolloutd.core.group import to_json
from rolloutd.inference import metrics
from rolloutd.inference.rollouts.builder import RolloutBuilder
from rolloutd.model.files import DECODED_AT_ONCE, ModelFiles
from rolloutd.plugins.judges.base import Score
from rolloutd.plugins.pool import PluginPool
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

    async def score(self, builders: Sequence[RolloutBuilder]) -> None:
        for builder in builders:
            texts = [await self._decode(sequence.ids) for sequence in builder.sequences]
            builder.rollout.response = "\n".join(texts)
            _take_back(builder.rollout)
        if not self._task.judge.is_none:
            name, sampled_texts = self._task.name, await self._sampled_texts(builders)
            with metrics.JUDGE_SECONDS.labels(name).time():
                scores = await self._plugins.judge(name, self._with(builders), sampled_texts)
            for builder, score in zip(builders, scores, strict=True):
                _give(builder.rollout, score)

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


def _take_back(rollout: pb.Rollout) -> None:
    """A rollout has a score already if its judge has changed, or judges its whole group again."""
    if rollout.HasField("reward") and rollout.metadata_json:
        metadata = json.loads(rollout.metadata_json)
        metadata.pop("judge", None)
        rollout.metadata_json = to_json(metadata or None)
    rollout.ClearField("reward")
    rollout.ClearField("reward_parts")


def _give(rollout: pb.Rollout, score: Score) -> None:
    if score.reward is not None:
        rollout.reward = score.reward
    rollout.reward_parts.update(score.parts)
    if score.notes:
        metadata = json.loads(rollout.metadata_json or "{}")
        rollout.metadata_json = to_json(metadata | {"judge": score.notes})
