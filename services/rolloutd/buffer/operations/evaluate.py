"""Runs an eval task under weights that stand still, and reads its groups back."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Container, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing

from rolloutd.buffer.datasets.catalog import Datasets
from rolloutd.buffer.loop import waiting
from rolloutd.buffer.loop.scheduler import Scheduler
from rolloutd.buffer.operations.reading import SerializedGroups, read_groups
from rolloutd.buffer.operations.weight_sync import WeightSync
from rolloutd.buffer.rules import call_prompts, evaluation
from rolloutd.buffer.rules.call_prompts import CallPrompts
from rolloutd.buffer.rules.features import check_readable, check_tasks
from rolloutd.buffer.state.lanes import eval_lane
from rolloutd.buffer.state.records import GroupRecord
from rolloutd.buffer.state.status import Status
from rolloutd.buffer.store import codec
from rolloutd.errors import Conflict, Stalled
from rolloutd.v1 import buffer_pb2 as pb
from rolloutd.v1 import rollout_pb2

_PROGRESS_S = 0.5

EvalEvent = pb.Progress | SerializedGroups | pb.EvalSummary


class Evaluator:
    """Holds `WeightSync.serial` while it generates, so all of its tokens have one version."""

    def __init__(self, scheduler: Scheduler, weight_sync: WeightSync, datasets: Datasets) -> None:
        self._scheduler = scheduler
        self._ledger = scheduler.ledger
        self._payloads = scheduler.store.payloads
        self._serial = weight_sync.serial
        self._datasets = datasets

    async def evaluate(
        self, task_name: str, pass_reward: float, features: Container[int]
    ) -> AsyncGenerator[EvalEvent]:
        """Gives progress, then the groups, then the summary. Close the generator to leave."""
        scheduler, ledger = self._scheduler, self._ledger
        asked = await asyncio.to_thread(self._datasets.evaluation_of, task_name)
        name = asked.task_name
        check_tasks((task for task in ledger.config.eval_tasks if task.name == name), features)

        def finished() -> bool:
            return not call_prompts.left_to_evaluate(ledger, name)

        async with AsyncExitStack() as sending:
            async with self._serial.held():  # No weight update can come between.
                await scheduler.mailbox.apply(lambda: self._begin(asked))
                scheduler.evaluating = name
                try:
                    while not await scheduler.mailbox.until(finished, _PROGRESS_S):
                        yield self._progress(asked)
                finally:
                    scheduler.evaluating = ""
                # The next operation may discard these groups while they are still being sent.
                limit_s = ledger.config.production.stall_timeout_s
                await sending.enter_async_context(self._payloads.hold(limit_s))
                records, model_step = ledger.lane(eval_lane(name)), ledger.run.weights.model_step
            check_readable(records, features)
            async with aclosing(self._results(name, records, model_step, pass_reward)) as events:
                async for event in events:
                    yield event

    def _begin(self, asked: CallPrompts) -> None:
        scheduler, ledger = self._scheduler, self._ledger
        if ledger.run.paused or ledger.run.released or ledger.drift:
            # The calls that end these states queue behind an evaluation, so it would wait in vain.
            raise Conflict(f"the evaluation would wait for {waiting.blocked_by(ledger, [])}")
        call_prompts.begin_evaluation(ledger, asked, scheduler.clock(), scheduler.fleet.void_lease)
        scheduler.note_progress()

    def _progress(self, asked: CallPrompts) -> pb.Progress:
        """Raises Stalled if it is time to give up."""
        ledger, needed = self._ledger, len(asked.prompts)
        left = call_prompts.left_to_evaluate(ledger, asked.task_name)
        running = ledger.count(eval_lane(asked.task_name), Status.RUNNING)
        reason = (
            waiting.blocked_by(ledger, self._scheduler.fleet.workers)
            or waiting.teacher_down(ledger, asked.task_name)
            or f"{left} more groups, with {running} running"
        )
        if self._scheduler.idle_s > (limit := ledger.config.production.stall_timeout_s):
            raise Stalled(f"the evaluation made no progress for {limit:g} s, waiting for {reason}")
        return pb.Progress(ready=needed - left, needed=needed, running=running, waiting_for=reason)

    async def _results(
        self, task_name: str, records: Sequence[GroupRecord], model_step: int, pass_reward: float
    ) -> AsyncGenerator[EvalEvent]:
        by_source = defaultdict(list)

        def serialize(record: GroupRecord, stored: Mapping[str, bytes]) -> list[bytes]:
            data = b"".join(codec.serialized(record, stored, model_step + 1))
            outcome = evaluation.scores_of(rollout_pb2.Group.FromString(data), pass_reward)
            by_source[outcome.data_source].append(outcome)
            return [data]

        async with aclosing(read_groups(self._payloads, records, serialize)) as parts:
            async for part in parts:
                yield part
        outcomes = [outcome for own in by_source.values() for outcome in own]
        yield pb.EvalSummary(
            task_name=task_name,
            model_step=model_step,
            skipped_prompts=len(self._datasets.sources[task_name].files) - len(records),
            metrics=evaluation.metrics_of(outcomes),
            by_source={source: evaluation.metrics_of(own) for source, own in by_source.items()},
        )
