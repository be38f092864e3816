"""Runs today's judges over stored rollouts, and sets their rewards beside those that were given.

A judge gets what it would have got then, but for the rollout's sandbox and folder, which are gone.
Nothing is written to the history.
"""

import asyncio
import heapq
import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np

from rolloutd.config import Config
from rolloutd.core import packing
from rolloutd.core.group import read_group, to_json
from rolloutd.core.messages import unpack_messages
from rolloutd.core.sequence import by_the_model, wire_sequences
from rolloutd.history.reading import Part, Reading, Stored
from rolloutd.model.files import ModelFiles, load_model_files
from rolloutd.plugins.judges.base import has_replies
from rolloutd.plugins.judges.results import Score
from rolloutd.plugins.pool import PluginError, PluginPool, open_plugins
from rolloutd.system.aio import run_side_by_side
from rolloutd.v1 import rollout_pb2 as pb

_GROUPS_AT_ONCE = 64
_CAUSES = 20
_ANSWER_CHARACTERS = 300


@dataclass(frozen=True)
class Disagreement:
    step: int
    task_name: str
    row: int
    group_id: int
    rollout_id: int
    given: float | None
    reward: float | None
    answer: str  # Its end.
    role: str = ""  # Whose rewards these are, if not the whole rollout's.

    @property
    def agrees(self) -> bool:
        if self.given is None or self.reward is None:
            return self.given == self.reward
        return math.isclose(self.given, self.reward, abs_tol=1e-9)

    @property
    def size(self) -> float:
        return abs((self.reward or 0) - (self.given or 0))


@dataclass
class Rescored:
    """Counts are of rollouts. The means are over those that have both rewards.

    Attributes:
        by_step: Those that changed, for each step that has any.
        without_tokens: Those that were judged on their text and length alone.
        skipped: Those that were not judged, by cause.
        largest: The largest changes.
    """

    judged: int = 0
    changed: int = 0
    given_mean: float | None = None
    reward_mean: float | None = None
    by_step: dict[int, int] = field(default_factory=dict)
    without_tokens: int = 0
    skipped: dict[str, int] = field(default_factory=dict)
    largest: list[Disagreement] = field(default_factory=list)


async def rescore(
    reading: Reading, parts: Sequence[Part], config: Config, shown: int, done: Callable[[], None]
) -> Rescored:
    """`done` is called after each group."""
    async with open_plugins(config, on_outage=None) as pool:
        judging = _Judging(config, pool, shown, done)
        for part in parts:
            stored = await asyncio.to_thread(reading.read, part)
            await run_side_by_side(map(judging.judge, stored))
    return judging.result()


class _Judging:
    def __init__(
        self, config: Config, pool: PluginPool, shown: int, done: Callable[[], None]
    ) -> None:
        self._pool, self._shown, self._done = pool, shown, done
        self._judged_tasks = {task.name for task in config.all_tasks if not task.judge.is_none}
        self._model = cache(lambda: load_model_files(config.model, config.trust_remote_code))
        self._turns = asyncio.Semaphore(_GROUPS_AT_ONCE)
        self._found, self._by_step, self._skipped = Rescored(), Counter[int](), Counter[str]()
        self._sums, self._pairs = np.zeros(2), 0

    async def judge(self, stored: Stored) -> None:
        async with self._turns:
            if cause := await self._judge(stored):
                is_listed = cause in self._skipped or len(self._skipped) < _CAUSES
                self._skipped[cause if is_listed else "other errors"] += len(stored.group.rollouts)
        self._done()

    def result(self) -> Rescored:
        found = self._found
        found.by_step, found.skipped = dict(sorted(self._by_step.items())), dict(+self._skipped)
        if self._pairs:
            found.given_mean, found.reward_mean = (self._sums / self._pairs).tolist()
        return found

    async def _judge(self, stored: Stored) -> str:
        """Gives the cause if the group cannot be judged."""
        group = stored.group
        if group.task_name not in self._judged_tasks:
            return f"the config has no judge for task {group.task_name}"
        has_tokens = bool(group.prompt_ids)
        if not (has_tokens or all(map(_is_one_turn, group.rollouts))):
            return "the history no longer has the tokens that tell its turns from their replies"
        given = []
        for rollout, length in zip(group.rollouts, stored.lengths, strict=True):
            if rollout.finish_reason:
                reward = rollout.reward if rollout.HasField("reward") else None
                given.append(Score(reward, role_rewards=dict(rollout.role_rewards)))
                _as_before_its_judge(rollout, None if has_tokens else length)
        for place in reversed(range(len(group.rollouts))):
            if not group.rollouts[place].finish_reason:
                self._skipped["it failed before its end"] += 1
                del group.rollouts[place]
        if not given:
            return ""
        try:
            scores = await self._pool.judge(group.task_name, group, self._sampled_texts(group))
        except PluginError as error:
            return str(error)
        self._found.judged += len(given)
        self._found.without_tokens += 0 if has_tokens else len(given)
        for one, old, score in zip(read_group(group).rollouts, given, scores, strict=True):
            ids = (stored.stamp.train_step, group.task_name, group.row, group.group_id)
            answer = one.answer[-_ANSWER_CHARACTERS:]
            of_rollout = partial(Disagreement, *ids, one.rollout_id, answer=answer)
            was, now = old.role_rewards, score.role_rewards
            roles = [of_rollout(was.get(r), now.get(r), role=r) for r in sorted({*was, *now})]
            self._add(of_rollout(old.reward, score.reward), roles)
        return ""

    def _add(self, one: Disagreement, roles: list[Disagreement]) -> None:
        """A rollout shows by its largest change. In a zero-sum game that is never its total's."""
        if one.given is not None and one.reward is not None:
            self._sums, self._pairs = (
                self._sums + np.array([one.given, one.reward]),
                self._pairs + 1,
            )
        if changes := [own for own in (one, *roles) if not own.agrees]:
            found, one = self._found, max(changes, key=lambda own: own.size)
            found.changed += 1
            self._by_step[one.step] += 1
            found.largest = heapq.nlargest(self._shown, [*found.largest, one], lambda d: d.size)

    def _sampled_texts(self, group: pb.Group) -> dict[int, str]:
        texts = {}
        for rollout in filter(has_replies, read_group(group).rollouts):
            model: ModelFiles = self._model()
            turns = (
                rollout.sequences[i].response_ids[start:end] for i, start, end in rollout.turns
            )
            texts[rollout.rollout_id] = "\n".join(model.decode(ids.tolist()) for ids in turns)
        return texts


def _is_one_turn(rollout: pb.Rollout) -> bool:
    return len(unpack_messages(rollout.messages_json or "[]", rollout.response)) <= 1


def _as_before_its_judge(rollout: pb.Rollout, lost_tokens: int | None) -> None:
    """Takes back the score, and the masking of stale tokens. Zeros stand for lost tokens."""
    metadata = json.loads(rollout.metadata_json or "{}")
    notes = metadata.pop("judge", None) if rollout.HasField("reward") else None
    given_columns = notes.get("given_columns", ()) if isinstance(notes, dict) else ()
    rollout.metadata_json, rollout.status = to_json(metadata or None), pb.STATUS_COMPLETED
    rollout.ClearField("reward")
    rollout.ClearField("reward_parts")
    rollout.ClearField("role_rewards")
    rollout.ClearField("error")
    if lost_tokens is not None:
        rollout.response_ids = rollout.logprobs = bytes(packing.ID_BYTES * lost_tokens)
        rollout.response_mask.CopyFrom(packing.pack_runs(np.ones(lost_tokens)))
        rollout.response_model_steps.CopyFrom(packing.pack_runs(np.zeros(lost_tokens)))
    for one in wire_sequences(rollout):
        mask, steps = map(packing.unpack_runs, (one.response_mask, one.response_model_steps))
        one.response_mask.CopyFrom(packing.pack_runs(by_the_model(mask, steps)))
        for place in reversed(range(len(one.columns))):
            if one.columns[place].name in given_columns:
                del one.columns[place]
