"""Groups and rollouts as Python code sees them: in a trainer, a judge or a filter."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd import packing
from rolloutd.v1 import rollout_pb2 as pb

STATUSES = {number: name.removeprefix("STATUS_").lower() for name, number in pb.Status.items()}
FINISH_REASONS = {
    number: name.removeprefix("FINISH_REASON_").lower()
    for name, number in pb.FinishReason.items()
    if number
}


@dataclass(kw_only=True, eq=False)
class Rollout:
    """One answer to a prompt.

    The four per-token arrays have one length. Arrays may be read-only; copy one to change it.

    Attributes:
        rollout_id: Unique within the run.
        session_id: Keeps the rollout on one worker, and seeds its sampling.
        status: "completed" in a batch.
        response: `response_ids` as text, without special tokens.
        finish_reason: "stop", "length", "context_limit" or "max_turns". None if unfinished.
        reward: None if the rollout was not judged.
        reward_parts: Named parts of the reward.
        metadata: Whatever the agent recorded.
        error: Why the rollout failed, or None.
        response_ids: The sampled ids, with the token that ended the answer.
        logprobs: After temperature, before top-p and top-k.
        response_mask: 1 where the token should be trained on, else 0.
        response_model_steps: The model step of the weights that sampled each token.
        routed_experts: Shaped [rows, layers, top_k], with a row for each token of prompt and
            response but the last. None unless the task has `return_routed_experts`.
    """

    rollout_id: int
    session_id: int
    status: str
    response: str
    finish_reason: str | None
    reward: float | None
    reward_parts: dict[str, float]
    metadata: dict[str, Any]
    error: str | None
    response_ids: NDArray[np.int32] = field(repr=False)
    logprobs: NDArray[np.float32] = field(repr=False)
    response_mask: NDArray[np.int32] = field(repr=False)
    response_model_steps: NDArray[np.int32] = field(repr=False)
    routed_experts: NDArray[np.integer[Any]] | None = field(repr=False)


@dataclass(kw_only=True, eq=False)
class Group:
    """One prompt, answered several times.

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
        rollouts: The answers.
    """

    group_id: int
    task_name: str
    prompt_ids: NDArray[np.int32] = field(repr=False)
    messages: list[dict[str, Any]]
    label: Any
    data_source: str
    row: int
    epoch: int
    metadata: dict[str, Any]
    status: str
    staleness: int
    attempts: int
    rollouts: list[Rollout] = field(repr=False)


def read_rollout(rollout: pb.Rollout) -> Rollout:
    has_experts = rollout.HasField("routed_experts")
    return Rollout(
        rollout_id=rollout.rollout_id,
        session_id=rollout.session_id,
        status=STATUSES[rollout.status],
        response=rollout.response,
        finish_reason=FINISH_REASONS.get(rollout.finish_reason),
        reward=rollout.reward if rollout.HasField("reward") else None,
        reward_parts=dict(rollout.reward_parts),
        metadata=json.loads(rollout.metadata_json or "{}"),
        error=rollout.error or None,
        response_ids=packing.unpack_ids(rollout.response_ids),
        logprobs=packing.unpack_logprobs(rollout.logprobs),
        response_mask=packing.unpack_runs(rollout.response_mask),
        response_model_steps=packing.unpack_runs(rollout.response_model_steps),
        routed_experts=packing.unpack_experts(rollout.routed_experts) if has_experts else None,
    )


def read_group(group: pb.Group) -> Group:
    return Group(
        group_id=group.group_id,
        task_name=group.task_name,
        prompt_ids=packing.unpack_ids(group.prompt_ids),
        messages=json.loads(group.messages_json or "[]"),
        label=json.loads(group.label_json or "null"),
        data_source=group.data_source,
        row=group.row,
        epoch=group.epoch,
        metadata=json.loads(group.metadata_json or "{}"),
        status=STATUSES[group.status],
        staleness=group.staleness,
        attempts=group.attempts,
        rollouts=[read_rollout(rollout) for rollout in group.rollouts],
    )
