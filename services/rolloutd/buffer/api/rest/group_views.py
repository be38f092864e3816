"""A group and its rollouts as JSON for people: text, cut where the weights changed."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from rolloutd.core.columns import FIELDS, as_lists
from rolloutd.core.group import Group, Rollout, read_group
from rolloutd.core.images import data_uri, digest_of
from rolloutd.core.results import GroupSummary, from_wire
from rolloutd.core.sequence import Sequence
from rolloutd.errors import Conflict
from rolloutd.model.files import ModelFiles
from rolloutd.v1 import buffer_pb2, rollout_pb2


@dataclass
class Segment:
    model_step: int  # -1 for text that no model sampled, such as tool output.
    tokens: int
    text: str
    sequence: int  # Its place in the rollout.


@dataclass
class TurnView:
    sequence: int
    start: int
    end: int


@dataclass
class SequenceText:
    prompt: str | None  # None if it is the group's.
    cause: str


@dataclass(kw_only=True)
class Arrays:
    response_ids: list[int]
    logprobs: list[float]
    response_mask: list[int]
    response_model_steps: list[int]
    columns: dict[str, list[Any]]


@dataclass(kw_only=True)
class SequenceTokens(Arrays):
    prompt_ids: list[int]
    cause: str
    image_digests: list[str]  # Of all its images, in order.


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
    turns: list[TurnView]
    tool_seconds: float


@dataclass(kw_only=True)
class RolloutView(RolloutText):
    messages: list[Any]
    sequences: list[SequenceText]


@dataclass(kw_only=True)
class RolloutTokens(Arrays, RolloutText):
    pass


@dataclass(frozen=True, kw_only=True)
class GroupView(GroupSummary):
    row: int = field()  # Unlike the summary's, these have no default.
    epoch: int = field()
    data_source: str
    messages: list[Any]
    label: Any
    metadata: dict[str, Any]
    prompt: str
    rollouts: list[RolloutView]
    images: dict[str, str]  # Data URIs, by the digests that messages and sequences name.


@dataclass(kw_only=True)
class TrainedRollout:
    rollout_id: int
    status: str
    finish_reason: str | None
    reward: float | None
    reward_parts: dict[str, float]
    response: str
    turns: list[TurnView]
    sequences: list[SequenceTokens]


@dataclass(kw_only=True)
class GroupTokens:
    group_id: int
    task_name: str
    row: int
    epoch: int
    data_source: str
    staleness: int
    label: Any
    metadata: dict[str, Any]
    rollouts: list[TrainedRollout]
    images: dict[str, str]


def view_group_tokens(pieces: list[bytes]) -> GroupTokens:
    """Every rollout's tokens are in its `sequences`, each of which has its own prompt."""
    group = read_group(rollout_pb2.Group.FromString(b"".join(pieces)))
    of_group = ("group_id", "task_name", "row", "epoch", "data_source", "staleness")
    of_rollout = ("rollout_id", "status", "finish_reason", "reward", "reward_parts", "response")
    return GroupTokens(
        **{name: getattr(group, name) for name in of_group},
        label=_strict_json(group.label),
        metadata=_strict_json(group.metadata),
        images=_images_of(group),
        rollouts=[
            TrainedRollout(
                **{name: getattr(rollout, name) for name in of_rollout},
                turns=[TurnView(*turn) for turn in rollout.turns],
                sequences=view_sequences(rollout),
            )
            for rollout in group.rollouts
        ],
    )


def view_group(
    summary: buffer_pb2.GroupSummary, message: rollout_pb2.Group, model: ModelFiles
) -> GroupView:
    group = read_group(message)
    return GroupView(
        **asdict(from_wire(summary)),
        data_source=group.data_source,
        messages=_strict_json(group.messages),
        label=_strict_json(group.label),
        metadata=_strict_json(group.metadata),
        images=_images_of(group),
        prompt=model.decode(group.prompt_ids.tolist(), special_tokens=True),
        rollouts=[
            RolloutView(
                **_shared(rollout, model),
                messages=_strict_json(rollout.messages),
                sequences=[_text_of(one, group, model) for one in rollout.sequences],
            )
            for rollout in group.rollouts
        ],
    )


def view_tokens(rollout: Rollout, model: ModelFiles) -> RolloutTokens:
    if rollout._sequences is not None:
        raise Conflict("this rollout's tokens are in sequences. Add /sequences to the path.")
    return RolloutTokens(**_shared(rollout, model), **_lists(rollout.sequences[0]))


def view_sequences(rollout: Rollout) -> list[SequenceTokens]:
    return [
        SequenceTokens(
            prompt_ids=one.prompt_ids.tolist(),
            cause=one.cause,
            image_digests=list(map(digest_of, one.images)),
            **_lists(one),
        )
        for one in rollout.sequences
    ]


def _images_of(group: Group) -> dict[str, str]:
    sequences = (one for rollout in group.rollouts for one in rollout.sequences)
    distinct = {*group.images, *(image for one in sequences for image in one.images)}
    return {digest_of(image): data_uri(image) for image in distinct}


def _lists(sequence: Sequence) -> dict[str, Any]:
    lists = {name: getattr(sequence, name).tolist() for name in FIELDS}
    return lists | {"columns": as_lists(sequence.columns)}


def _text_of(sequence: Sequence, group: Group, model: ModelFiles) -> SequenceText:
    ids = sequence.prompt_ids
    own = None if ids is group.prompt_ids else model.decode(ids.tolist(), special_tokens=True)
    return SequenceText(own, sequence.cause)


def _shared(rollout: Rollout, model: ModelFiles) -> dict[str, Any]:
    plain = ("rollout_id", "session_id", "status", "finish_reason", "reward", "reward_parts")
    plain_too = ("error", "response", "answer", "tool_seconds")
    return {name: getattr(rollout, name) for name in (*plain, *plain_too)} | {
        "metadata": _strict_json(rollout.metadata),
        "turns": [TurnView(*turn) for turn in rollout.turns],
        "segments": [
            segment
            for place, sequence in enumerate(rollout.sequences)
            for segment in _segments(place, sequence, model)
        ],
    }


def _segments(place: int, sequence: Sequence, model: ModelFiles) -> list[Segment]:
    steps = sequence.response_model_steps
    cuts = np.flatnonzero(np.diff(steps)) + 1
    return [
        Segment(int(own[0]), len(ids), model.decode(ids.tolist(), special_tokens=True), place)
        for ids, own in zip(
            np.split(sequence.response_ids, cuts), np.split(steps, cuts), strict=True
        )
        if len(ids)
    ]


def _strict_json(value: Any) -> Any:
    """A dataset's row may hold half a surrogate pair, and a reply may not."""
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
