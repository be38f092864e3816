"""Tries a task's judge and filter on made-up answers, for `rolloutd check` and for a reload.

They may be slow or cost money, so they get only a few rows. A failure is a fault only if a real
rollout could fail in the same way.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from itertools import cycle
from typing import NamedTuple, NoReturn

import numpy as np

from rolloutd.config.task import Task
from rolloutd.core.group import Group, Rollout, to_json, write_group
from rolloutd.model.files import ModelFiles
from rolloutd.plugins.host import FILTERS
from rolloutd.plugins.pool import PluginError, PluginPool
from rolloutd.plugins.process import PossibleOutage
from rolloutd.sandbox.base import SandboxError
from rolloutd.v1 import rollout_pb2 as pb

_FIRST_TRIALS = 3  # Rows. After these, only the first row of each data source is tried.
_MOST_TRIALS = 20


class Failure(NamedTuple):
    row: int
    error: PluginError
    excuse: str  # Why a real rollout may fare better, or empty.

    def __str__(self) -> str:
        return ". ".join(filter(None, (f"on a made-up answer, {self.error}", self.excuse)))


class _AbsentSandbox:
    def __init__(self) -> None:
        self.was_wanted = False

    async def take(self, *_: object) -> NoReturn:
        self.was_wanted = True
        raise SandboxError("a made-up answer has no sandbox")

    running = take


def is_worth_a_trial(
    task: Task, readings: Mapping[str, object], data_source: str, tried: Collection[str]
) -> bool:
    """`readings` are those of the row's `LabelCheck`, and `tried` has each tried row's source."""
    is_opaque = any(read is None for name, read in readings.items() if name != "code")
    has_room = len(tried) < (_FIRST_TRIALS if data_source in tried else _MOST_TRIALS)
    return has_room and (is_opaque or _has_own_filter(task))


async def try_plugins(
    pool: PluginPool, task: Task, model: ModelFiles, prompts: Sequence[pb.Group]
) -> Failure | None:
    """Stops at the first failure. The pool must be one that waits out no outage."""
    for prompt in prompts:
        sandbox = _AbsentSandbox()
        try:
            await _try_one(pool, task, _made_up_group(task, model, prompt), sandbox)
        except (PluginError, SandboxError) as raised:
            error = raised if isinstance(raised, PluginError) else PluginError(str(raised))
            return Failure(prompt.row, error, _excuse(task, error, sandbox))
    return None


def _has_own_filter(task: Task) -> bool:
    return not task.filter.is_none and task.filter.name not in FILTERS


async def _try_one(pool: PluginPool, task: Task, group: pb.Group, sandbox: _AbsentSandbox) -> None:
    if not task.judge.is_none:
        judged = pb.Group()
        judged.CopyFrom(group)
        if task.name not in pool.judged_whole:
            del judged.rollouts[2:]  # The others repeat these.
        lent = {one.rollout_id: sandbox for one in judged.rollouts if task.sandbox}
        scores = await pool.judge(task.name, judged, sandboxes=lent)
        if any(score.columns for score in scores):  # A filter may read them.
            return
        for rollout, score in zip(group.rollouts, cycle(scores)):
            rollout.MergeFrom(pb.Rollout(reward=score.reward, reward_parts=score.parts))
            rollout.metadata_json = to_json({"judge": score.notes} if score.notes else None)
    if _has_own_filter(task):
        await pool.keep(task.name, group)


def _made_up_group(task: Task, model: ModelFiles, prompt: pb.Group) -> pb.Group:
    """Its rollouts give the label and no answer, in turn."""
    no_answer, label = "I cannot tell.", json.loads(prompt.label_json or "null")
    answer = "" if label is None else str(label).encode(errors="replace").decode()
    texts = [answer or no_answer, no_answer]
    rollouts = []
    for place in range(task.group_size):
        ids = model.tokenizer.encode(text := texts[place % 2], add_special_tokens=False)
        rollouts.append(
            Rollout(
                rollout_id=place + 1,
                response=text,
                response_ids=np.array(ids, np.int32),
                logprobs=np.full(len(ids), -1, np.float32),
                model_step=0,
            )
        )
    answered = Group(prompt_ids=np.array([], np.int32), rollouts=rollouts)
    made = pb.Group.FromString(b"".join(write_group(answered)))
    group = pb.Group(task_name=task.name, rollouts=made.rollouts)
    group.MergeFrom(prompt)
    return group


def _excuse(task: Task, error: PluginError, sandbox: _AbsentSandbox) -> str:
    if isinstance(error, PossibleOutage):
        return "A run waits out an outage."
    if task.agent.name != "single_turn":
        return "That answer lacks the turns and metadata of the task's agent."
    if sandbox.was_wanted:
        return "A real rollout has one."
    if task.teacher or task.sampling.top_logprobs or task.sampling.keep_mask:
        return "That answer lacks the columns of the task's teacher and sampling."
    return ""
