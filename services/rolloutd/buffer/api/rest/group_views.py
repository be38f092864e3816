"""A group and its rollouts as JSON for people: text, cut where the weights changed.

A view takes each field from the attribute of the same name, unless `_view` is given its value.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypeVar

import numpy as np

from rolloutd.chat.stored import StoredTurns
from rolloutd.core.columns import as_lists
from rolloutd.core.group import Group, Rollout, read_group
from rolloutd.core.images import data_uri, digest_of
from rolloutd.core.results import GroupSummary, from_wire
from rolloutd.errors import Conflict
from rolloutd.model.files import ModelFiles
from rolloutd.v1 import buffer_pb2, rollout_pb2

View = TypeVar("View")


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
    role: str
    messages: list[Any]  # Its turns, and the text between them. Empty for a rollout's only one.


@dataclass(kw_only=True)
class Arrays:
    response_ids: list[int]
    logprobs: list[float | None]  # NaN becomes null.
    response_mask: list[int]
    response_model_steps: list[int]
    columns: dict[str, list[Any]]


@dataclass(kw_only=True)
class SequenceTokens(Arrays):
    prompt_ids: list[int]
    cause: str
    role: str
    image_digests: list[str]  # Of all its images, in order.


@dataclass(kw_only=True)
class JudgedRollout:
    rollout_id: int
    status: str
    finish_reason: str | None
    reward: float | None
    reward_parts: dict[str, float]
    role_rewards: dict[str, float]
    response: str
    turns: list[TurnView]


@dataclass(kw_only=True)
class RolloutText(JudgedRollout):
    session_id: int
    metadata: dict[str, Any]
    error: str | None
    answer: str
    segments: list[Segment]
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
class TrainedRollout(JudgedRollout):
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
    rollouts = [_view(TrainedRollout, one, sequences=view_sequences(one)) for one in group.rollouts]
    return _view(GroupTokens, group, images=_images_of(group), rollouts=rollouts)


def view_group(
    summary: buffer_pb2.GroupSummary, message: rollout_pb2.Group, model: ModelFiles | None
) -> GroupView:
    group = read_group(message)
    prompt = model.decode(group.prompt_ids.tolist(), special_tokens=True) if model else ""
    rollouts = []
    for rollout in group.rollouts:
        texts = [_text_of(rollout, place, group, model) for place in range(len(rollout.sequences))]
        segments = _segments(rollout, model)
        rollouts.append(_view(RolloutView, rollout, segments=segments, sequences=texts))
    known = asdict(from_wire(summary))
    return _view(
        GroupView, group, **known, prompt=prompt, rollouts=rollouts, images=_images_of(group)
    )


def view_tokens(rollout: Rollout, model: ModelFiles | None) -> RolloutTokens:
    if not rollout._sequences.is_plain:
        raise Conflict("this rollout's tokens are in sequences. Add /sequences to the path.")
    return _view(RolloutTokens, rollout, segments=_segments(rollout, model))


def view_sequences(rollout: Rollout) -> list[SequenceTokens]:
    return [
        _view(SequenceTokens, one, image_digests=list(map(digest_of, one.images)))
        for one in rollout.sequences
    ]


def _view(kind: Callable[..., View], source: object, **given: Any) -> View:
    names = (own.name for own in fields(kind) if own.name not in given)  # type: ignore[arg-type]
    return kind(**{name: _plain(name, getattr(source, name)) for name in names}, **given)


def _plain(name: str, value: Any) -> Any:
    match name:
        case "label" | "metadata" | "messages":
            # A dataset's row may hold half a surrogate pair, and a reply may not.
            return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
        case "turns":
            return [TurnView(*turn) for turn in value]
        case "columns":
            return as_lists(value)
    return value.tolist() if isinstance(value, np.ndarray) else value


def _images_of(group: Group) -> dict[str, str]:
    sequences = (one for rollout in group.rollouts for one in rollout.sequences)
    distinct = {*group.images, *(image for one in sequences for image in one.images)}
    return {digest_of(image): data_uri(image) for image in distinct}


def _text_of(rollout: Rollout, place: int, group: Group, model: ModelFiles | None) -> SequenceText:
    sequence = rollout.sequences[place]
    ids, own = sequence.prompt_ids, None
    if ids is not group.prompt_ids:
        own = model.decode(ids.tolist(), special_tokens=True) if model else ""
    # A rollout's own `messages` are only its last conversation, so the others are read from tokens.
    has_others = len(rollout.sequences) > 1 and len(sequence.response_ids)
    messages = StoredTurns(model).read(rollout, place) if model and has_others else []
    return SequenceText(own, sequence.cause, sequence.role, messages)


def _segments(rollout: Rollout, model: ModelFiles | None) -> list[Segment]:
    if not (model and any(len(one.response_ids) for one in rollout.sequences)):
        # The history has let the tokens go, or is read with no tokenizer.
        return [Segment(-1, 0, rollout.response, 0)] if rollout.response else []
    segments = []
    for place, sequence in enumerate(rollout.sequences):
        steps = sequence.response_model_steps
        cuts = np.flatnonzero(np.diff(steps)) + 1
        for ids, own in zip(
            np.split(sequence.response_ids, cuts), np.split(steps, cuts), strict=True
        ):
            if len(ids):
                text = model.decode(ids.tolist(), special_tokens=True)
                segments.append(Segment(int(own[0]), len(ids), text, place))
    return segments
