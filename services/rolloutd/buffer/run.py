"""The facade that gRPC, REST and the metrics call."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, nullcontext
from functools import partial

from rolloutd.buffer.inputs import Inputs
from rolloutd.buffer.loop.scheduler import Scheduler
from rolloutd.buffer.operations.checkpointer import Checkpointer
from rolloutd.buffer.operations.control import Control
from rolloutd.buffer.operations.describe import describe_run
from rolloutd.buffer.operations.evaluate import Evaluator
from rolloutd.buffer.operations.exporter import Exporter
from rolloutd.buffer.operations.group_admin import GroupAdmin
from rolloutd.buffer.operations.historian import Historian
from rolloutd.buffer.operations.prompt_admin import PromptAdmin
from rolloutd.buffer.operations.reading import SerializedGroups, read_groups
from rolloutd.buffer.operations.service_stream import ServiceStream, check_hello
from rolloutd.buffer.puts.receiver import PutReceiver
from rolloutd.buffer.reloader import Reloader
from rolloutd.buffer.rules import eval_history, undelivered
from rolloutd.buffer.rules.call_prompts import CallPrompts
from rolloutd.buffer.rules.delivery import BatchRequest, Delivery, delivery_of
from rolloutd.buffer.state.records import BatchRecord, GroupRecord
from rolloutd.buffer.store import codec
from rolloutd.config import Config
from rolloutd.errors import Conflict, NotFound
from rolloutd.v1 import buffer_pb2 as pb
from rolloutd.v1 import worker_pb2


class Run:
    """One run, for one unbroken stretch of holding its lease in Redis.

    - A transport knows only this class and its parts, such as `control` and `groups`. None of them
      hands out the ledger, the loop or the store.
    - A command goes through the scheduler's mailbox, and returns once its change is committed.
      When the lease is lost, commands raise `Unavailable`, and the next lease gets a new `Run`.
    - A query changes nothing. Those that do not await read the ledger as it is, so they may show a
      change whose commit is still on its way.
    """

    def __init__(self, scheduler: Scheduler, inputs: Inputs) -> None:
        self._scheduler = scheduler
        self._ledger = scheduler.ledger
        self._datasets = datasets = inputs.datasets
        self.reloader = Reloader(scheduler, inputs)
        self.evaluator = Evaluator(scheduler, datasets)
        export = scheduler.ledger.config.export
        self.exporter = Exporter(scheduler, export) if export else None
        self.historian = Historian(scheduler)
        rewinding = self.exporter.rewinding if self.exporter else nullcontext
        self.control = Control(scheduler, rewinding)
        self.checkpoints = Checkpointer(scheduler, rewinding)
        self.groups = GroupAdmin(scheduler)
        self.prompts = PromptAdmin(scheduler, datasets)
        self.puts = PutReceiver(scheduler, inputs.preparer)

    # Commands

    def ask(self, request: BatchRequest) -> asyncio.Future[Delivery]:
        """Asks for a batch. Cancel the future to leave."""
        return self._scheduler.ask(request)

    def weights_check_ids(self, *, update_follows: bool) -> list[int]:
        self._scheduler.weight_sync.expect(update_follows, self._scheduler.clock())
        return self._scheduler.weight_sync.agreement.ids

    def connect(self, first: worker_pb2.WorkRequest) -> ServiceStream:
        """Takes the first message of an inference service, unless its config differs."""
        check_hello(first.hello, self._ledger, self._datasets.node_settings)
        stream = ServiceStream(self._scheduler, first.hello.service_id)
        stream.receive(first)
        return stream

    # Queries

    @property
    def config(self) -> Config:
        """The config in force, which includes what was changed on the live run."""
        return self._ledger.config

    @property
    def progress(self) -> pb.Progress:
        """How far the next batch has come."""
        return self._scheduler.progress

    @property
    def redis_full(self) -> bool:
        return self._ledger.redis_full

    @property
    def last_batch(self) -> BatchRecord | None:
        return self._ledger.batches.get(self._ledger.run.train_step)

    def status(self) -> pb.GetStatusResponse:
        status = describe_run(self._scheduler)
        status.history_error = self.historian.error
        status.history_lost_rollouts = self.historian.lost_rollouts
        return status

    def held_groups(self) -> dict[str, int]:
        """Counts by status, with the groups of evaluations."""
        return dict(Counter(group.status.value for group in self._ledger.groups.values()))

    def lifetime_tally(self, task_name: str, field: str) -> int:
        return self._ledger.lifetime_tally(task_name, field)

    def undelivered_prompts(self, task_name: str) -> dict[str, int]:
        """Counts by cause."""
        return undelivered.by_cause(self._ledger, task_name)

    def keeps_batch(self, train_step: int) -> bool:
        return train_step in self._ledger.batches

    def kept_batch(self, train_step: int) -> Delivery:
        if (batch := self._ledger.batches.get(train_step)) is None:
            kept = ", ".join(map(str, sorted(self._ledger.batches))) or "none"
            raise NotFound(f"the buffer holds no batch {train_step}; it keeps {kept}")
        return delivery_of(self._ledger, batch, replayed=True)

    def evaluations(self, task_name: str) -> list[pb.PastEvaluation]:
        """By model step. With no name, those of every eval task."""
        return eval_history.results(eval_history.kept(self._ledger, task_name))

    def newest_evaluations(self) -> list[pb.PastEvaluation]:
        return eval_history.results(eval_history.newest(self._ledger))

    async def history(self, limit: int) -> list[BatchRecord]:
        """The newest batches, oldest first, without their groups."""
        next_step = self._ledger.run.next_step
        steps = range(max(1, next_step - limit), next_step)
        return await self._scheduler.store.reader.history(steps)

    async def prompts_of(self, request: pb.ProduceBatchRequest) -> CallPrompts:
        """Checks and tokenizes the prompts that a call has brought."""
        return await asyncio.to_thread(self._datasets.prompts_of, request, self.config)

    async def read_batch(
        self, batch: BatchRecord, groups: Sequence[GroupRecord]
    ) -> AsyncGenerator[SerializedGroups]:
        """Reads some or all of a batch's groups, masked as that batch delivers them."""
        parts = read_groups(
            self._scheduler.store.pieces, groups, partial(codec.as_delivered, batch)
        )
        try:
            async with aclosing(parts):
                async for part in parts:
                    yield part
        except codec.Missing as error:
            kept = self._ledger.batches.get(batch.train_step)
            if not kept or kept.taken_at != batch.taken_at:
                raise  # It left meanwhile, as the caller's next try will be told.
            raise Conflict(
                f"batch {batch.train_step} is damaged: {error}. Redis has lost data. Call "
                "resume(name, replace=True), or start(model_step=..., path=...)."
            ) from None
