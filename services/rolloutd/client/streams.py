"""Reads the streams that carry groups."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from rolloutd.client.batch import Batch, HeldGroups
from rolloutd.client.shards import Shard
from rolloutd.core.results import Evaluation, from_wire
from rolloutd.errors import Unavailable
from rolloutd.v1 import buffer_pb2, rollout_pb2


@dataclass
class Received:
    groups: HeldGroups = field(default_factory=HeldGroups)
    summary: Any = None
    shard_lengths: list[buffer_pb2.ShardLengths] = field(default_factory=list)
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
                received.shard_lengths.append(message.shard_lengths)
            case "part":
                received.parts.append(message.part)
            case "summary":
                received.summary = message.summary
    return received


def as_batch(received: Received, *, rank: int | None = None) -> Batch:
    """`rank` is None unless the batch is one of several shards."""
    plain = _fields(
        received, "train_step", "model_step", "replayed", "short", "stats", "trainable_tokens"
    )
    shard = None if rank is None else Shard.of(rank, received.shard_lengths)
    held: Any = received.groups  # `Batch` takes these in place of a list.
    return Batch(groups=held, _shard=shard, **plain)


def as_evaluation(received: Received) -> Evaluation:
    plain = _fields(received, "task_name", "model_step", "skipped_prompts", "metrics", "by_source")
    return Evaluation(groups=received.groups.read(), **plain)


def _fields(received: Received, *names: str) -> dict[str, Any]:
    if received.summary is None:
        raise Unavailable("the stream ended early")
    return {name: from_wire(getattr(received.summary, name)) for name in names}
