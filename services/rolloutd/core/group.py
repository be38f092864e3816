"""Groups and rollouts as Python code sees them: in a trainer, a judge or a filter."""

import json
from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rolloutd.core import packing
from rolloutd.core.messages import MessagesField, WithMessages, pack_messages
from rolloutd.errors import InvalidRequest
from rolloutd.v1 import rollout_pb2 as pb

STATUSES = {number: name.removeprefix("STATUS_").lower() for name, number in pb.Status.items()}
FINISH_REASONS = {
    number: name.removeprefix("FINISH_REASON_").lower()
    for name, number in pb.FinishReason.items()
    if number
}
UNPENALIZED = "unpenalized"
"""The part of a reward that holds it before its length penalty."""

_UNSET: Any = None


@dataclass(kw_only=True, eq=False)
class Rollout(WithMessages):
    """One answer to a prompt.

    The four per-token arrays have one length. In a batch they are read-only; copy one to change it.

    To make one for `put_groups`, give `response_ids`, `logprobs`, `reward`, and `model_step` if one
    set of weights sampled all its tokens. Lists do for arrays. To give it text, add `response`,
    and `messages` if you have them.

    Attributes:
        rollout_id: Unique within the run.
        session_id: Keeps the rollout on one worker, and seeds its sampling.
        status: "completed" in a batch.
        response: `response_ids` as text, without special tokens.
        answer: The model's last turn as text, without its reasoning and tool calls. It is "" if the
            turn ended inside its reasoning. It never holds a tool's or an environment's words.
        messages: The whole conversation, the prompt's messages included. Each of the model's turns
            has `content`, and may have `reasoning_content` and `tool_calls`.
        finish_reason: "stop", "length", "context_limit" or "max_turns". None if unfinished.
        reward: None if the rollout was not judged.
        reward_parts: Named parts of the reward.
        metadata: Whatever the agent recorded.
        error: Why the rollout failed, or None.
        response_ids: The sampled ids, with the token that ended the answer.
        logprobs: After temperature, before top-p and top-k.
        response_mask: 1 where the token should be trained on, else 0. It is 0 for a token that no
            model sampled, such as tool output, which has logprob 0 and model step -1.
        response_model_steps: The model step of the weights that sampled each token.
        model_step: The same, if one set of weights sampled them all. Otherwise None.
        routed_experts: Shaped [rows, layers, top_k], with a row for each token of prompt and
            response but the last. None unless the task has `return_routed_experts`.
    """

    rollout_id: int = 0
    session_id: int = 0
    status: str = "completed"
    response: str = ""
    finish_reason: str | None = "stop"
    reward: float | None = None
    reward_parts: dict[str, float] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    messages: MessagesField = field(default=MessagesField(), repr=False)
    response_ids: NDArray[np.int32] = field(repr=False)
    logprobs: NDArray[np.float32] = field(repr=False)
    response_mask: NDArray[np.int32] = field(default=_UNSET, repr=False)
    response_model_steps: NDArray[np.int32] = field(default=_UNSET, repr=False)
    routed_experts: NDArray[np.integer[Any]] | None = field(default=None, repr=False)
    model_step: InitVar[int | None] = None

    def __post_init__(self, model_step: int | None) -> None:
        self.response_ids = _integers(self.response_ids, "response_ids")
        self.logprobs = np.asarray(self.logprobs, dtype=np.float32)
        if self.response_model_steps is _UNSET:
            if model_step is None:
                raise InvalidRequest("a rollout needs one of model_step and response_model_steps")
            self.response_model_steps = np.full(len(self.response_ids), model_step)
        elif model_step not in (None, _only_step(self)):
            raise InvalidRequest("model_step and response_model_steps disagree; give one of them")
        self.response_model_steps = _integers(self.response_model_steps, "response_model_steps")
        if self.response_mask is _UNSET:
            self.response_mask = (self.response_model_steps != packing.NOT_SAMPLED).astype(np.int32)
        self.response_mask = _integers(self.response_mask, "response_mask")


def _only_step(rollout: Rollout) -> int | None:
    steps = set(np.unique(rollout.response_model_steps).tolist()) - {packing.NOT_SAMPLED}
    return steps.pop() if len(steps) == 1 else None


# In the class's body, the property would become the argument's default.
Rollout.model_step = property(_only_step)  # type: ignore[attr-defined]


@dataclass(kw_only=True, eq=False)
class Group:
    """One prompt, answered several times.

    To make one for `put_groups`, give `task_name`, `prompt_ids` and `rollouts`.

    Attributes:
        group_id: Unique within the run.
        task_name: The task that drew the prompt.
        prompt_ids: The prompt as the model saw it.
        messages: The prompt as chat messages. Empty if the dataset gave token ids.
        label: The reference answer, or None.
        data_source: The row's `data_source` column, or "".
        row: The place of the prompt in its dataset, from 0.
        epoch: The pass over the dataset, from 0.
        metadata: The row's other columns.
        status: "completed" in a batch.
        staleness: `train_step - model_step - 1` for the group's oldest token.
        attempts: How often the group expired, or was started again after an interruption.
        train_step: The batch that delivered it. None if none has.
        rollouts: The answers.
    """

    group_id: int = 0
    task_name: str = ""
    prompt_ids: NDArray[np.int32] = field(repr=False)
    messages: list[dict[str, Any]] = field(default_factory=list)
    label: Any = None
    data_source: str = ""
    row: int = 0
    epoch: int = 0
    metadata: dict[str, Any] = field(default_factory=dict)
    status: str = "completed"
    staleness: int = 0
    attempts: int = 0
    train_step: int | None = None
    rollouts: list[Rollout] = field(repr=False)

    def __post_init__(self) -> None:
        self.prompt_ids = _integers(self.prompt_ids, "prompt_ids")
        for rollout in self.rollouts:
            rollout._prompt = self.messages


def _integers(values: ArrayLike, name: str) -> NDArray[np.int32]:
    """Refuses what a cast would change in silence."""
    array = np.asarray(values)
    if array.ndim == 1 and array.dtype == np.int32:
        return array
    if (
        array.ndim != 1
        or array.dtype.kind not in "biuf"
        or (np.abs(array) >= 2**31).any()
        or (array % 1).any()
    ):
        raise InvalidRequest(f"{name} must be a flat list of 32-bit integers")
    return array.astype(np.int32)


def read_rollout(rollout: pb.Rollout) -> Rollout:
    has_experts, parts = rollout.HasField("routed_experts"), rollout.reward_parts
    read = object.__new__(Rollout)  # It needs none of the checks, and a batch has thousands.
    read.rollout_id = rollout.rollout_id
    read.session_id = rollout.session_id
    read.status = STATUSES[rollout.status]
    read.response = rollout.response
    read._stored = (text, read.response) if (text := rollout.messages_json) else None
    read.finish_reason = FINISH_REASONS.get(rollout.finish_reason)
    read.reward = rollout.reward if rollout.HasField("reward") else None
    read.reward_parts = dict(parts) if parts else {}
    read.metadata = json.loads(text) if (text := rollout.metadata_json) else {}
    read.error = rollout.error or None
    read.response_ids = packing.unpack_ids(rollout.response_ids)
    read.logprobs = packing.unpack_logprobs(rollout.logprobs)
    read.response_mask = packing.unpack_runs(rollout.response_mask)
    read.response_model_steps = packing.unpack_runs(rollout.response_model_steps)
    read.routed_experts = packing.unpack_experts(rollout.routed_experts) if has_experts else None
    return read


def read_group(group: pb.Group) -> Group:
    return Group(
        group_id=group.group_id,
        task_name=group.task_name,
        prompt_ids=packing.unpack_ids(group.prompt_ids),
        messages=json.loads(text) if (text := group.messages_json) else [],
        label=json.loads(text) if (text := group.label_json) else None,
        data_source=group.data_source,
        row=group.row,
        epoch=group.epoch,
        metadata=json.loads(text) if (text := group.metadata_json) else {},
        status=STATUSES[group.status],
        staleness=group.staleness,
        attempts=group.attempts,
        train_step=group.train_step if group.HasField("train_step") else None,
        rollouts=[read_rollout(rollout) for rollout in group.rollouts],
    )


def write_group(group: Group) -> list[bytes]:
    """Pieces that join into a serialized Group. Protobuf would copy each token three more times."""
    try:
        head = pb.Group(
            group_id=group.group_id,
            task_name=group.task_name,
            prompt_ids=packing.pack_ids(group.prompt_ids),
            messages_json=to_json(group.messages or None),
            label_json=to_json(group.label),
            data_source=group.data_source,
            row=group.row,
            epoch=group.epoch,
            metadata_json=to_json(group.metadata or None),
        )
        pieces = [head.SerializeToString()]
        for rollout in group.rollouts:
            pieces += packing.as_field(
                pb.Group.ROLLOUTS_FIELD_NUMBER, _write_rollout(rollout, group)
            )
    except (TypeError, ValueError, IndexError) as error:
        raise InvalidRequest(f"a group cannot be sent: {error}") from None
    return pieces


def _write_rollout(rollout: Rollout, group: Group) -> list[bytes]:
    experts, messages = rollout.routed_experts, rollout._known_messages(group.messages)
    head = pb.Rollout(
        rollout_id=rollout.rollout_id,
        session_id=rollout.session_id,
        response=rollout.response,
        messages_json=to_json(pack_messages(messages, rollout.response) or None),
        finish_reason=wire_finish_reason(rollout.finish_reason),
        reward=None if rollout.reward is None else float(rollout.reward),
        reward_parts=rollout.reward_parts or None,
        metadata_json=to_json(rollout.metadata or None),
        response_mask=packing.pack_runs(rollout.response_mask),
        response_model_steps=packing.pack_runs(rollout.response_model_steps),
        routed_experts=None if experts is None else packing.pack_experts(np.asarray(experts)),
    )
    ids, logprobs = packing.pack_ids(rollout.response_ids), packing.pack_logprobs(rollout.logprobs)
    return [
        head.SerializeToString(),
        packing.field_head(pb.Rollout.RESPONSE_IDS_FIELD_NUMBER, len(ids)),
        ids,
        packing.field_head(pb.Rollout.LOGPROBS_FIELD_NUMBER, len(logprobs)),
        logprobs,
    ]


@cache
def wire_status(name: str) -> pb.Status.ValueType:
    return pb.Status.Value(f"STATUS_{name.upper()}")


@cache
def wire_finish_reason(name: str | None) -> pb.FinishReason.ValueType:
    return pb.FinishReason.Value(f"FINISH_REASON_{(name or 'unspecified').upper()}")


def to_json(value: Any, default: Callable[[Any], Any] | None = None) -> str:
    """The text of a `_json` field. JSON has no NaN or infinity, so they become null."""
    if value is None:
        return ""
    text = json.dumps(value, default=default)
    if "NaN" in text or "Infinity" in text:
        return json.dumps(json.loads(text, parse_constant=lambda _: None))
    return text
