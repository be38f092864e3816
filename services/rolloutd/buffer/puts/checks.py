"""What a group from outside must be like. It also fills in what a producer may leave out."""

import json
import math
from typing import NoReturn

import numpy as np

from rolloutd.buffer.puts.token_checks import check_ids, check_tokens
from rolloutd.config import Config
from rolloutd.config.task import Task
from rolloutd.core import limits
from rolloutd.core.group import FINISH_REASONS
from rolloutd.core.nesting import MAX_DEPTH, is_too_deep
from rolloutd.core.packing import unpack_logprobs
from rolloutd.core.rewards import for_roles
from rolloutd.core.sequence import wire_sequences
from rolloutd.model.files import ModelFiles
from rolloutd.v1 import rollout_pb2 as pb

_ROLE_CHARACTERS = 100
_JSON_KINDS = {list: "array", dict: "object", object: "value"}


def check_group(group: pb.Group, config: Config, model: ModelFiles) -> None:
    """Raises ValueError with the cause."""
    task, count = config.find_task(group.task_name), len(group.rollouts)
    group.task_name = task.name
    if not 0 < count <= limits.GROUP_SIZE:
        raise ValueError(f"it has {count} rollouts, and must have 1 to {limits.GROUP_SIZE}")
    if max(group.row, group.epoch) >= 2**53:
        raise ValueError("row and epoch must be below 2^53")
    check_ids(group.prompt_ids, "prompt_ids", model)
    _check_json(group.messages_json, "messages", list)
    _check_json(group.label_json, "label", object)
    _check_json(group.metadata_json, "metadata", dict)
    _keep_foreign_ids(group, "group_id")
    needs_rewards, needs_experts = task.filter.name == "mixed_rewards", task.return_routed_experts
    for place, rollout in enumerate(group.rollouts):
        try:
            _check_rollout(rollout, group.prompt_ids, model)
            _check_roles(rollout, task)
            if needs_rewards and not rollout.HasField("reward"):
                raise ValueError("it has no reward, which the task's filter needs")
            if needs_experts and not all(
                one.HasField("routed_experts") for one in wire_sequences(rollout)
            ):
                raise ValueError("it has no routed_experts, which the task returns")
        except ValueError as error:
            raise ValueError(f"rollout {place}: {error}") from None
    if 0 < sum(one.HasField("reward") for one in group.rollouts) < count:
        sequences = (one for rollout in group.rollouts for one in wire_sequences(rollout))
        if any(np.isnan(unpack_logprobs(one.logprobs)).any() for one in sequences):
            raise ValueError(
                "it has a rollout of messages alone, so all of its rollouts must have a reward, or "
                "none. Put a demonstration with no reward in a group of its own."
            )


def _check_roles(rollout: pb.Rollout, task: Task) -> None:
    """As after a judge, `reward` is the sum of the `role_rewards` unless it is set."""
    roles = {one.role for one in wire_sequences(rollout)}
    if task.roles and (others := roles - set(task.policy_roles)):
        raise ValueError(f"the role {min(others)!r:.100} is none of the task's policy roles")
    if len(roles) > limits.ROLES or max(map(len, roles)) > _ROLE_CHARACTERS:
        raise ValueError(f"it may have {limits.ROLES} roles, of {_ROLE_CHARACTERS} characters each")
    if rollout.role_rewards:
        kept = for_roles(rollout.role_rewards, roles)
        rollout.role_rewards.clear()
        rollout.role_rewards.update(kept)
        if not rollout.HasField("reward"):
            rollout.reward = math.fsum(kept.values())


def _check_rollout(rollout: pb.Rollout, prompt_ids: bytes, model: ModelFiles) -> None:
    check_tokens(rollout, prompt_ids, model)
    if not 0 <= rollout.tool_seconds < math.inf:
        raise ValueError("tool_seconds must be finite, and not below 0")
    if rollout.error or rollout.journal:
        raise ValueError("a finished rollout has no error and no journal")
    rewards = rollout.reward, *rollout.reward_parts.values(), *rollout.role_rewards.values()
    if not all(abs(one) <= limits.REWARD for one in rewards):
        raise ValueError(f"a reward must be a finite number, within ±{limits.REWARD:g}")
    del rollout.replaced[:]  # Only the run's own services replace rollouts.
    rollout.finish_reason = rollout.finish_reason or pb.FINISH_REASON_STOP
    if rollout.finish_reason not in FINISH_REASONS:
        raise ValueError(f"there is no finish_reason {rollout.finish_reason}")
    _check_json(rollout.metadata_json, "metadata", dict)
    if rollout.messages_json:
        _check_json(rollout.messages_json, "messages", list)
        if not all(isinstance(message, dict) for message in json.loads(rollout.messages_json)):
            raise ValueError("each of its messages must be a JSON object")
    if rollout.rollout_id or rollout.session_id:
        _keep_foreign_ids(rollout, "rollout_id", "session_id")
    rollout.status = pb.STATUS_COMPLETED


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")


_strict = json.JSONDecoder(parse_constant=_refuse)


def _check_json(text: str, name: str, kind: type) -> None:
    try:
        fits = not text or (
            isinstance(value := _strict.decode(text), kind) and not is_too_deep(value)
        )
    except (ValueError, RecursionError):
        fits = False
    if not fits:
        raise ValueError(
            f"{name} must be a JSON {_JSON_KINDS[kind]}, at most {MAX_DEPTH} levels deep"
        )


def _keep_foreign_ids(message: pb.Group | pb.Rollout, *names: str) -> None:
    if foreign := {name: str(getattr(message, name)) for name in names if getattr(message, name)}:
        metadata = json.loads(message.metadata_json or "{}")
        message.metadata_json = json.dumps(metadata | {"foreign_ids": foreign})
