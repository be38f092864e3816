"""How data-parallel ranks divide a batch. It depends only on the batch, so all ranks agree."""

import heapq
from collections.abc import Sequence

from rolloutd.buffer.state.records import BatchRecord, GroupRecord
from rolloutd.core import limits
from rolloutd.errors import InvalidRequest


def check_shard(rank: int, world: int) -> None:
    if not rank < world <= limits.BATCH_SIZE:
        raise InvalidRequest(
            f"a shard is (rank, world), with rank < world <= {limits.BATCH_SIZE}, not {rank, world}"
        )


def lengths(group: GroupRecord) -> list[int]:
    """Of each of its sequences, with the prompt."""
    return [
        length
        for rollout in group.rollouts
        for length in rollout.lengths or [group.prompt_tokens + rollout.tokens]
    ]


def split(groups: Sequence[GroupRecord], world: int, mini_batches: int) -> list[list[GroupRecord]]:
    """Gives the largest group to the lightest shard, in turn. Each keeps the batch's order.

    Ranks wait for each other at every step of the optimizer, so each mini-batch is balanced alone.
    """
    sizes, ranks = [sum(lengths(group)) for group in groups], {}
    for first in range(min(mini_batches, len(groups))):
        places = range(first, len(groups), mini_batches)
        loads = [(0, rank) for rank in range(min(world, len(places)))]
        for place in sorted(places, key=lambda place: -sizes[place]):
            load, ranks[place] = loads[0]
            heapq.heapreplace(loads, (load + sizes[place], ranks[place]))
    shards: list[list[GroupRecord]] = [[] for _ in range(world)]
    for place, group in enumerate(groups):
        shards[ranks[place]].append(group)
    return shards


def trainable_tokens(batch: BatchRecord, groups: Sequence[GroupRecord]) -> int:
    return sum(
        count
        for group in groups
        for rollout in group.rollouts
        for model_step, count in rollout.trainable_by_step
        if model_step >= batch.trainable_from[group.task_name]
    )
