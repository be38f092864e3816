"""The messages of one ProduceBatch call: progress, then groups, then the summary."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator

from rolloutd.buffer.groups import assemble, mask_stale_tokens
from rolloutd.buffer.rules.records import GroupRecord
from rolloutd.buffer.scheduler import Delivery, Scheduler
from rolloutd.buffer.store.store import Store
from rolloutd.v1 import buffer_pb2 as pb

_MESSAGE_BYTES = 1 << 20  # The fastest size, and well below the 4 MiB that any client accepts.
_MAX_MESSAGE_BYTES = 3 << 20
_BYTES_A_TOKEN = 12  # An id, a logprob and some text.
_MAX_GROUPS_A_READ = 64

_PROGRESS_CHECK_S = 0.2
_PROGRESS_REPEAT_S = 5.0


async def batch_stream(
    scheduler: Scheduler, request: pb.ProduceBatchRequest
) -> AsyncGenerator[pb.ProduceBatchResponse]:
    outcome = scheduler.ask(request.train_step, request.batch_size)
    try:
        shown, shown_at = None, 0.0
        while (await asyncio.wait([outcome], timeout=_PROGRESS_CHECK_S))[1]:
            if scheduler.progress != shown or time.monotonic() - shown_at > _PROGRESS_REPEAT_S:
                shown, shown_at = scheduler.progress, time.monotonic()
                yield pb.ProduceBatchResponse(progress=shown)
    finally:
        outcome.cancel()

    async for message in delivery_messages(scheduler.store, outcome.result()):
        yield message


async def delivery_messages(
    store: Store, delivery: Delivery
) -> AsyncIterator[pb.ProduceBatchResponse]:
    batch = delivery.batch
    for records in _reads(delivery):
        message = pb.ProduceBatchResponse()
        stored = await store.read_payloads(records)
        for record, payloads in zip(records, stored, strict=True):
            group = message.groups.groups.add()
            assemble(group, record, payloads, batch.train_step)
            mask_stale_tokens(group, batch.trainable_from[record.task_name])
        for piece in _within_limit(message):
            yield piece
    yield pb.ProduceBatchResponse(
        summary=pb.BatchSummary(
            train_step=batch.train_step,
            model_step=batch.model_step,
            replayed=delivery.replayed,
            short=len(batch.group_ids) < batch.batch_size,
            stats=pb.BatchStats.FromString(batch.stats),
        )
    )


def _reads(delivery: Delivery) -> Iterator[list[GroupRecord]]:
    """Splits the groups into runs that should each make about one message."""
    records, size = [], 0
    for record in delivery.groups:
        records.append(record)
        size += record.tokens * _BYTES_A_TOKEN
        if size >= _MESSAGE_BYTES or len(records) == _MAX_GROUPS_A_READ:
            yield records
            records, size = [], 0
    if records:
        yield records


def _within_limit(message: pb.ProduceBatchResponse) -> Iterator[pb.ProduceBatchResponse]:
    if message.ByteSize() <= _MAX_MESSAGE_BYTES:
        yield message
        return
    for group in message.groups.groups:
        data = group.SerializeToString()
        if len(data) <= _MAX_MESSAGE_BYTES:
            yield pb.ProduceBatchResponse(groups=pb.Groups(groups=[group]))
            continue
        for start in range(0, len(data), _MESSAGE_BYTES):
            end = start + _MESSAGE_BYTES
            fragment = pb.GroupFragment(data=data[start:end], last=end >= len(data))
            yield pb.ProduceBatchResponse(group_fragment=fragment)
