"""What a group from outside must be like. It also fills in what a producer may leave out."""

import json
import math
from typing import NoReturn

import numpy as np

from rolloutd.config import Config
from rolloutd.config.section import suggest
from rolloutd.config.task import Task
from rolloutd.core import limits, packing
from rolloutd.core.group import FINISH_REASONS
from rolloutd.model.files import ModelFiles
from rolloutd.v1 import rollout_pb2 as pb

_JSON_KINDS = {list: "array", dict: "object", object: "value"}
_UNSIGNED = np.dtype("<u4")
_EXPERT_TYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32")


def find_task(config: Config, name: str) -> Task:
    if not name and len(config.tasks) == 1:
        return config.tasks[0]
    if name not in config.task_by_name:
        raise ValueError(f"there is no task {name!r:.100}; {suggest(name, config.task_by_name)}")
    return config.task_by_name[name]


def check_group(group: pb.Group, config: Config, model: ModelFiles) -> None:
    """Raises ValueError with the cause."""
    task, count = find_task(config, group.task_name), len(group.rollouts)
    group.task_name = task.name
    if (task.has_dataset or "group_size" in task.model_fields_set) and count != task.group_size:
        raise ValueError(f"it has {count} rollouts, but the task's group_size is {task.group_size}")
    if not 0 < count <= limits.GROUP_SIZE:
        raise ValueError(f"it has {count} rollouts, and must have 1 to {limits.GROUP_SIZE}")
    if max(group.row, group.epoch) >= 2**53:
        raise ValueError("row and epoch must be below 2^53")
    prompt_length = _check_ids(group.prompt_ids, "prompt_ids", model)
    _check_json(group.messages_json, "messages", list)
    _check_json(group.label_json, "label", object)
    _check_json(group.metadata_json, "metadata", dict)
    _keep_foreign_ids(group, "group_id")
    needs_rewards, needs_experts = task.filter.name == "mixed_rewards", task.return_routed_experts
    for place, rollout in enumerate(group.rollouts):
        try:
            _check_rollout(rollout, prompt_length, model)
            if needs_rewards and not rollout.HasField("reward"):
                raise ValueError("it has no reward, which the task's filter needs")
            if needs_experts and not rollout.HasField("routed_experts"):
                raise ValueError("it has no routed_experts, which the task returns")
        except ValueError as error:
            raise ValueError(f"rollout {place}: {error}") from None


def _check_rollout(rollout: pb.Rollout, prompt_length: int, model: ModelFiles) -> None:
    length = _check_ids(rollout.response_ids, "response_ids", model)
    _check_logprobs(rollout.logprobs, length)
    _check_runs(rollout, length)
    if rollout.error or rollout.journal:
        raise ValueError("a finished rollout has no error and no journal")
    parts = rollout.reward_parts
    if not math.isfinite(rollout.reward) or (parts and not all(map(math.isfinite, parts.values()))):
        raise ValueError("a reward must be a finite number")
    if rollout.HasField("routed_experts"):
        _check_experts(rollout.routed_experts, rows=prompt_length + length - 1)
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


def _check_ids(data: bytes, name: str, model: ModelFiles) -> int:
    length, extra_bytes = divmod(len(data), packing.ID_BYTES)
    if extra_bytes or not 0 < length <= limits.ROLLOUT_TOKENS:
        raise ValueError(f"{name} must hold 1 to {limits.ROLLOUT_TOKENS} ids of 4 bytes each")
    ids = np.frombuffer(data, _UNSIGNED)  # A negative id reads as a large one.
    if ids.item(ids.argmax()) >= model.vocab_size:  # `max` takes longer to call than to compute.
        model.check_ids(packing.unpack_ids(data).tolist())
    return length


def _check_logprobs(data: bytes, length: int) -> None:
    _check_length("logprobs", len(data) / 4, length)
    logprobs = packing.unpack_logprobs(data)
    lowest, highest = logprobs.item(logprobs.argmin()), logprobs.item(logprobs.argmax())
    if not -math.inf < lowest <= highest <= 1e-3:  # Rounding can give a little over 0.
        raise ValueError("logprobs must be finite, and not above 0")


def _check_runs(rollout: pb.Rollout, length: int) -> None:
    steps, mask = rollout.response_model_steps, rollout.response_mask
    step_values = _values(steps, "response_model_steps", length)
    if not packing.NOT_SAMPLED <= min(step_values) <= max(step_values) < 2**31:
        raise ValueError("a model step must be at least 0, or -1 for a token that was not sampled")
    if not mask.lengths:
        mask.lengths.extend(steps.lengths)
        mask.values.extend(int(step != packing.NOT_SAMPLED) for step in step_values)
    if set(_values(mask, "response_mask", length)) - {0} != {1}:
        raise ValueError("response_mask must hold only 0 and 1, and at least one 1")
    if packing.NOT_SAMPLED in step_values:
        unsampled = packing.unpack_runs(steps) == packing.NOT_SAMPLED
        if packing.unpack_runs(mask)[unsampled].any():
            raise ValueError("a token with model step -1 must have mask 0")
        if packing.unpack_logprobs(rollout.logprobs)[unsampled].any():
            raise ValueError("a token with model step -1 must have logprob 0")


def _values(runs: pb.Runs, name: str, length: int) -> list[int]:
    values, lengths = runs.values[:], runs.lengths[:]
    if len(values) != len(lengths) or 0 in lengths:
        raise ValueError("runs need as many values as lengths, and no length of 0")
    _check_length(name, sum(lengths), length)
    return values


def _check_length(name: str, own: float, length: int) -> None:
    if own != length:
        raise ValueError(f"{name} has {own:g} entries, but response_ids has {length}")


def _check_experts(experts: pb.RoutedExperts, rows: int) -> None:
    size = np.dtype(experts.dtype).itemsize if experts.dtype in _EXPERT_TYPES else 0
    if not 0 < len(experts.data) == rows * experts.layers * experts.top_k * size:
        raise ValueError(f"routed_experts must be integers shaped [{rows}, layers, top_k]")


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")


_strict = json.JSONDecoder(parse_constant=_refuse)


def _check_json(text: str, name: str, kind: type) -> None:
    try:
        fits = not text or isinstance(_strict.decode(text), kind)
    except (ValueError, RecursionError):
        fits = False
    if not fits:
        raise ValueError(f"{name} must be a JSON {_JSON_KINDS[kind]}")


def _keep_foreign_ids(message: pb.Group | pb.Rollout, *names: str) -> None:
    if foreign := {name: str(getattr(message, name)) for name in names if getattr(message, name)}:
        metadata = json.loads(message.metadata_json or "{}")
        message.metadata_json = json.dumps(metadata | {"foreign_ids": foreign})
