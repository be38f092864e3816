"""Makes the results from the buffer's messages."""

from collections.abc import Callable
from dataclasses import fields
from functools import cache
from operator import attrgetter
from typing import Any

from google.protobuf.message import Message

from rolloutd.core.group import STATUSES
from rolloutd.core.results import batches, groups, prompts, run
from rolloutd.v1 import buffer_pb2 as pb
from rolloutd.v1.rollout_pb2 import Status

_CLASSES: dict[type[Message], type[Any]] = {
    pb.BatchStats: batches.BatchStats,
    pb.WeightsResult: run.WeightsResult,
    pb.Checkpoint: run.Checkpoint,
    pb.PutGroupsResponse: groups.PutResult,
    pb.GroupSummary: groups.GroupSummary,
    pb.FoundRollout: groups.FoundRollout,
    pb.SearchResponse: groups.SearchResult,
    pb.EvalMetrics: batches.EvalMetrics,
    pb.PastEvaluation: batches.PastEvaluation,
    pb.PromptHistory: prompts.PromptHistory,
    pb.ListPromptsResponse: prompts.PromptPage,
    pb.AddPromptsResponse: prompts.AddedPrompts,
    pb.TaskStatus: run.TaskStatus,
    pb.WorkerStatus: run.WorkerStatus,
    pb.GetStatusResponse: run.RunStatus,
}


def from_wire(value: Any) -> Any:
    """Turns a message, or one of its fields, into plain values and results."""
    if isinstance(value, Message):
        kind: Any = type(value)
        return _CLASSES[kind](**{name: read(value) for name, read in _readers(kind).items()})
    if isinstance(value, str | int | float):
        return value
    if hasattr(value, "items"):
        return {key: from_wire(value[key]) for key in sorted(value)}
    return [from_wire(item) for item in value]


@cache
def _readers(kind: type[Message]) -> dict[str, Callable[[Message], Any]]:
    described = kind.DESCRIPTOR.fields_by_name
    return {own.name: _reader(described[own.name]) for own in fields(_CLASSES[kind])}


def _reader(described: Any) -> Callable[[Message], Any]:
    name, is_optional = described.name, described.has_presence
    is_status, is_error = described.enum_type is Status.DESCRIPTOR, name.endswith("error")

    def read(message: Message) -> Any:
        if is_optional and not message.HasField(name):
            return None
        value = from_wire(getattr(message, name))
        if is_status:
            return [STATUSES[one] for one in value] if isinstance(value, list) else STATUSES[value]
        return value or None if is_error else value

    is_plain = not (is_optional or is_status or is_error or described.message_type)
    return attrgetter(name) if is_plain and not described.is_repeated else read
