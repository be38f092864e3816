"""A group and its rollouts as JSON for people: text, cut where the weights changed."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from rolloutd.core.group import Rollout, read_group
from rolloutd.core.results import GroupSummary, from_wire
from rolloutd.model.files import ModelFiles
from rolloutd.v1 import buffer_pb2, rollout_pb2


@dataclass
class Segment:
    model_step: int  # -1 for text that no model sampled, such as tool output.
    tokens: int
    text: str


@dataclass(kw_only=True)
class RolloutText:
    rollout_id: int
    session_id: int
    status: str
    finish_reason: str | None
    reward: float | None
    reward_parts: dict[str, float]
    metadata: dict[str, Any]
    error: str | None
    response: str
    answer: str
    segments: list[Segment]


@dataclass(kw_only=True)
class RolloutView(RolloutText):
    messages: list[Any]


@dataclass(kw_only=True)
class RolloutTokens(RolloutText):
    response_ids: list[int]
    logprobs: list[float]
    response_mask: list[int]
    response_model_steps: list[int]


@dataclass(frozen=True, kw_only=True)
class GroupView(GroupSummary):
    row: int
    epoch: int
    data_source: str
    messages: list[Any]
    label: Any
    metadata: dict[str, Any]
    prompt: str
    rollouts: list[RolloutView]


def view_group(
    summary: buffer_pb2.GroupSummary, message: rollout_pb2.Group, model: ModelFiles
) -> GroupView:
    group = read_group(message)
    return GroupView(
        **asdict(from_wire(summary)),
        row=group.row,
        epoch=group.epoch,
        data_source=group.data_source,
        messages=_strict_json(group.messages),
        label=_strict_json(group.label),
        metadata=_strict_json(group.metadata),
        prompt=model.decode(group.prompt_ids.tolist(), special_tokens=True),
        rollouts=[
            RolloutView(**_shared(rollout, model), messages=_strict_json(rollout.messages))
            for rollout in group.rollouts
        ],
    )


def view_tokens(rollout: Rollout, model: ModelFiles) -> RolloutTokens:
    arrays = ("response_ids", "logprobs", "response_mask", "response_model_steps")
    lists = {name: getattr(rollout, name).tolist() for name in arrays}
    return RolloutTokens(**_shared(rollout, model), **lists)


def _shared(rollout: Rollout, model: ModelFiles) -> dict[str, Any]:
    plain = ("rollout_id", "session_id", "status", "finish_reason", "reward", "reward_parts")
    steps = rollout.response_model_steps
    cuts = np.flatnonzero(np.diff(steps)) + 1
    return {name: getattr(rollout, name) for name in (*plain, "error", "response", "answer")} | {
        "metadata": _strict_json(rollout.metadata),
        "segments": [
            Segment(int(own[0]), len(ids), model.decode(ids.tolist(), special_tokens=True))
            for ids, own in zip(
                np.split(rollout.response_ids, cuts), np.split(steps, cuts), strict=True
            )
            if len(ids)
        ],
    }


def _strict_json(value: Any) -> Any:
    """A dataset's row may hold half a surrogate pair, and a reply may not."""
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
