"""Routes that take a batch, and read its tokens as JSON."""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request
from pydantic import Field

from rolloutd.buffer.api.rest.common import Body, CurrentRun, Step
from rolloutd.buffer.api.rest.group_views import GroupTokens, view_group_tokens
from rolloutd.buffer.rules import shards
from rolloutd.buffer.rules.delivery import BatchRequest
from rolloutd.core.results import BatchStats, from_wire
from rolloutd.errors import InvalidRequest
from rolloutd.v1 import buffer_pb2

router = APIRouter(prefix="/batches", tags=["batches"])

_PAGE_BYTES = 2 << 20  # As stored. JSON takes about four times as much.


class NewBatch(Body):
    batch_size: Step = Field(description="In groups.")
    train_step: Step = Field(description="1 for the first batch, then one more each time.")


class Page(Body):
    limit: int = Field(100, ge=1, le=1_000)
    offset: int = Field(0, ge=0)


@dataclass
class TakenBatch:
    train_step: int
    model_step: int
    replayed: bool
    short: bool
    trainable_tokens: int
    stats: BatchStats
    group_ids: list[int]


@dataclass
class BatchPage:
    total: int
    next_offset: int | None
    groups: list[GroupTokens]


@router.post("")
async def take_batch(run: CurrentRun, body: NewBatch, request: Request) -> TakenBatch:
    """Waits for the batch of a training step. Asking again gives the same batch."""
    outcome = run.ask(BatchRequest(body.train_step, body.batch_size))
    leaving = asyncio.ensure_future(request.receive())  # The body is read, so this is a disconnect.
    try:
        either: list[asyncio.Future[Any]] = [outcome, leaving]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not outcome.done():
            raise InvalidRequest("the caller has left")
    finally:
        outcome.cancel()
        leaving.cancel()
    delivery = outcome.result()
    batch = delivery.batch
    return TakenBatch(
        train_step=batch.train_step,
        model_step=batch.model_step,
        replayed=delivery.replayed,
        short=len(batch.group_ids) < batch.batch_size,
        trainable_tokens=shards.trainable_tokens(batch, delivery.groups),
        stats=from_wire(buffer_pb2.BatchStats.FromString(batch.stats)),
        group_ids=list(batch.group_ids),
    )


@router.get("/{train_step}/groups")
async def read_batch(
    run: CurrentRun,
    train_step: Annotated[int, Path(ge=1)],
    page: Annotated[Page, Query()],
) -> BatchPage:
    """The tokens of a kept batch. Long groups make a page short, so follow `next_offset`."""
    delivery = run.kept_batch(train_step)
    asked = delivery.groups[page.offset :][: page.limit]
    sizes = accumulate(group.size for group in asked)
    shown = asked[: max(1, sum(size <= _PAGE_BYTES for size in sizes))]
    groups = []
    async with aclosing(run.read_batch(delivery.batch, shown)) as parts:
        async for part in parts:
            groups += await asyncio.to_thread(list, map(view_group_tokens, part))
    end, total = page.offset + len(shown), len(delivery.groups)
    return BatchPage(total, end if end < total else None, groups)
