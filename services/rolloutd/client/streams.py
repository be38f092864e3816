"""Reads the streams that carry groups."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from rolloutd.client.batch import Batch, HeldGroups, Shard
from rolloutd.core.packing import unpack_ids
from rolloutd.core.results import Evaluation, from_wire
from rolloutd.errors import Unavailable
from rolloutd.v1 import buffer_pb2, rollout_pb2


@dataclass
class Received:
    groups: HeldGroups = field(default_factory=HeldGroups)
    summary: Any = None
    shard_lengths: dict[int, list[int]] = field(default_factory=dict)
    parts: list[buffer_pb2.ReadBatchRequest] = field(default_factory=list)  # In place of groups.


def receive(
    messages: Iterable[Any], on_progress: Callable[[buffer_pb2.Progress], None] | None = None
) -> Received:
    received, fragments = Received(), []
    for message in messages:
        match message.WhichOneof("content"):
            case "progress" if on_progress:
                on_progress(message.progress)
            case "groups":
                received.groups.items += message.groups.groups
            case "group_fragment":
                fragments.append(message.group_fragment.data)
                if message.group_fragment.last:
                    received.groups.items.append(rollout_pb2.Group.FromString(b"".join(fragments)))
                    fragments.clear()
            case "shard_lengths":
                own = received.shard_lengths.setdefault(message.shard_lengths.rank, [])
                own += unpack_ids(message.shard_lengths.lengths).tolist()
            case "part":
                received.parts.append(message.part)
            case "summary":
                received.summary = message.summary
    return received


def as_batch(received: Received, *, is_shard: bool = False) -> Batch:
    plain = _fields(
        received, "train_step", "model_step", "replayed", "short", "stats", "trainable_tokens"
    )
    shard = Shard.of(received.groups.table(), received.shard_lengths.values()) if is_shard else None
    held: Any = received.groups  # `Batch` takes these in place of a list.
    return Batch(groups=held, _shard=shard, **plain)


def as_evaluation(received: Received) -> Evaluation:
    plain = _fields(received, "task_name", "model_step", "skipped_prompts", "metrics", "by_source")
    return Evaluation(groups=received.groups.read(), **plain)


def _fields(received: Received, *names: str) -> dict[str, Any]:
    if received.summary is None:
        raise Unavailable("the stream ended early")
    return {name: from_wire(getattr(received.summary, name)) for name in names}
