"""The messages of one ProduceBatch call: progress, then groups, then the summary."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace

from rolloutd.buffer.api.grpc.group_stream import Streamed
from rolloutd.buffer.replica import Replica, parts_of
from rolloutd.buffer.rules import shards
from rolloutd.buffer.rules.delivery import BatchRequest, Delivery
from rolloutd.buffer.run import Run
from rolloutd.buffer.state.records import BatchRecord, GroupRecord
from rolloutd.core.packing import pack_ids
from rolloutd.errors import InvalidRequest
from rolloutd.v1 import buffer_pb2 as pb

_LENGTHS_A_MESSAGE = 250_000
_PROGRESS_CHECK_S = 0.2
_PROGRESS_REPEAT_S = 5.0


async def batch_stream(run: Run, request: pb.ProduceBatchRequest) -> AsyncGenerator[Streamed]:
    shard = request.shard if request.HasField("shard") else None
    if shard is not None:
        shards.check_shard(shard.rank, shard.world)
    outcome = run.ask(replace(await _read(run, request), world=shard.world if shard else 1))
    try:
        shown, shown_at = None, 0.0
        while (await asyncio.wait([outcome], timeout=_PROGRESS_CHECK_S))[1]:
            if run.progress != shown or time.monotonic() - shown_at > _PROGRESS_REPEAT_S:
                shown, shown_at = run.progress, time.monotonic()
                yield pb.ProduceBatchResponse(progress=shown)
    finally:
        outcome.cancel()

    messages = delivery_messages(run, outcome.result(), shard, names_only=request.names_only)
    async with aclosing(messages):
        async for message in messages:
            yield message


async def _read(run: Run, request: pb.ProduceBatchRequest) -> BatchRequest:
    count = len(request.prompts_json)
    if not count:
        if request.task_name or request.group_size or request.chat_template_kwargs_json:
            raise InvalidRequest(
                "chat_template_kwargs, task_name and group_size go only with prompts"
            )
        return BatchRequest(request.train_step, request.batch_size)
    if request.batch_size not in (0, count):
        raise InvalidRequest(f"batch_size is {request.batch_size}, but there are {count} prompts")
    return BatchRequest(request.train_step, count, await run.prompts_of(request))


async def delivery_messages(
    run: Run, delivery: Delivery, shard: pb.Shard | None = None, *, names_only: bool = False
) -> AsyncGenerator[Streamed]:
    batch, own = delivery.batch, delivery.groups
    if shard is not None:
        parts = shards.split(delivery.groups, shard.world, shard.mini_batches or 1)
        own = parts[shard.rank]
        for message in _length_messages(batch, parts):
            yield message
    if names_only:
        for part in parts_of(batch, own):
            yield pb.ProduceBatchResponse(part=part)
    else:
        async with aclosing(run.read_batch(batch, own)) as reads:
            async for groups in reads:
                yield groups
    summary = pb.BatchSummary(
        train_step=batch.train_step,
        model_step=batch.model_step,
        replayed=delivery.replayed,
        short=len(batch.group_ids) < batch.batch_size,
        stats=pb.BatchStats.FromString(batch.stats),
        trainable_tokens=shards.trainable_tokens(batch, delivery.groups),
    )
    yield pb.ProduceBatchResponse(summary=summary)


async def part_stream(replica: Replica, part: pb.ReadBatchRequest) -> AsyncGenerator[Streamed]:
    async with aclosing(await replica.open_part(part)) as reads:
        async for groups in reads:
            yield groups


def _length_messages(
    batch: BatchRecord, parts: Sequence[Sequence[GroupRecord]]
) -> Iterator[pb.ProduceBatchResponse]:
    places = {group_id: place for place, group_id in enumerate(batch.group_ids)}
    for rank, part in enumerate(parts):
        lengths, groups = [], []
        for group in part:
            lengths += (own := shards.lengths(group))
            trainable = shards.trainable_tokens(batch, [group])
            groups += [places[group.group_id], len(own), len(group.rollouts), trainable]
        for start in range(0, max(len(lengths), len(groups)), _LENGTHS_A_MESSAGE):
            span = slice(start, start + _LENGTHS_A_MESSAGE)
            some = pb.ShardLengths(
                rank=rank, lengths=pack_ids(lengths[span]), groups=pack_ids(groups[span])
            )
            yield pb.ProduceBatchResponse(shard_lengths=some)
