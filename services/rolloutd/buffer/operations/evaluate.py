"""Runs an eval task under weights that stand still, and reads its groups back."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from dataclasses import asdict
from functools import partial

from rolloutd.buffer.datasets.catalog import Datasets
from rolloutd.buffer.loop import waiting
from rolloutd.buffer.loop.scheduler import Scheduler
from rolloutd.buffer.operations.reading import SerializedGroups, read_groups
from rolloutd.buffer.rules import call_prompts, eval_history, evaluation
from rolloutd.buffer.rules.call_prompts import CallPrompts
from rolloutd.buffer.state.lanes import eval_lane
from rolloutd.buffer.state.status import Status
from rolloutd.buffer.store import codec
from rolloutd.core.results import from_wire
from rolloutd.errors import Conflict, SetupError, Stalled
from rolloutd.v1 import buffer_pb2 as pb
from rolloutd.v1 import rollout_pb2

log = logging.getLogger(__name__)

_PROGRESS_S = 0.5


class Evaluator:
    """Holds `WeightSync.serial` while it generates, so all of its tokens have one version."""

    def __init__(self, scheduler: Scheduler, datasets: Datasets) -> None:
        self._scheduler = scheduler
        self._ledger = scheduler.ledger
        self._pieces = scheduler.store.pieces
        self._serial = scheduler.weight_sync.serial
        self._datasets = datasets

    async def evaluate(
        self, task_name: str, pass_reward: float | None
    ) -> AsyncGenerator[pb.EvaluateResponse | SerializedGroups]:
        """Gives progress, then the groups, then the summary. Close the generator to leave."""
        ledger = self._ledger
        with ExitStack() as sending:
            async with self._serial.held():  # No weight update or reload can come between.
                asked = await asyncio.to_thread(self._datasets.evaluation_of, task_name)
                async with aclosing(self._generate(asked)) as reports:
                    async for progress in reports:
                        yield pb.EvaluateResponse(progress=progress)
                summary = await self._summarize(asked.task_name, pass_reward)
                # The next operation may discard these groups while they are still being sent.
                limit_s = ledger.config.production.stall_timeout_s
                sending.enter_context(self._scheduler.sweeper.holds.hold(limit_s))
                records = ledger.lane(eval_lane(asked.task_name))
            serialize = partial(codec.serialized, train_step=summary.model_step + 1)
            async with aclosing(read_groups(self._pieces, records, serialize)) as parts:
                async for part in parts:
                    yield part
            yield pb.EvaluateResponse(summary=summary)

    async def follow_schedule(self) -> None:
        """Runs the eval tasks as they fall due. One that fails is tried again under new weights.

        It queues for `serial` in the tick that commits the weights, so it is ahead of the next
        update.
        """
        scheduler = self._scheduler
        while True:
            if await scheduler.mailbox.until(lambda: scheduler.due_evaluations, timeout=60):
                async with self._serial.held():
                    for task_name in scheduler.due_evaluations:
                        await self._run_due(task_name)

    async def _run_due(self, task_name: str) -> None:
        weights = self._ledger.run.weights
        try:
            asked = await asyncio.to_thread(self._datasets.evaluation_of, task_name)
            async for _ in self._generate(asked):
                pass
            await self._summarize(task_name, None)
        except (Conflict, SetupError, Stalled) as error:
            log.error(
                "cannot evaluate %s at model step %d: %s", task_name, weights.model_step, error
            )
            self._scheduler.skip_evaluation(task_name)

    async def _generate(self, asked: CallPrompts) -> AsyncGenerator[pb.Progress]:
        scheduler = self._scheduler

        def finished() -> bool:
            return not call_prompts.left_to_evaluate(self._ledger, asked.task_name)

        await scheduler.mailbox.apply(lambda: self._begin(asked))
        with scheduler.evaluating(asked.task_name):
            while not await scheduler.mailbox.until(finished, _PROGRESS_S):
                yield self._progress(asked)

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
            or waiting.outage_of(ledger, asked.task_name)
            or f"{left} more groups, with {running} running"
        )
        if self._scheduler.idle_s > (limit := ledger.config.production.stall_timeout_s):
            raise Stalled(f"the evaluation made no progress for {limit:g} s, waiting for {reason}")
        return pb.Progress(ready=needed - left, needed=needed, running=running, waiting_for=reason)

    async def _summarize(self, task_name: str, pass_reward: float | None) -> pb.EvalSummary:
        """Scores the task's groups, and stores and logs the result. None is the task's own mark."""
        ledger, source = self._ledger, self._datasets.sources[task_name]
        records, model_step = ledger.lane(eval_lane(task_name)), ledger.run.weights.model_step
        passing = source.maker.task.pass_reward if pass_reward is None else pass_reward
        by_source = defaultdict(list)

        def score(part: SerializedGroups) -> None:
            for pieces in part:
                group = rollout_pb2.Group.FromString(b"".join(pieces))
                by_source[group.data_source].append(evaluation.scores_of(group, passing))

        serialize = partial(codec.serialized, train_step=model_step + 1)
        async with aclosing(read_groups(self._pieces, records, serialize)) as parts:
            async for part in parts:
                await asyncio.to_thread(score, part)
        skipped = set(range(len(source.files))) - {record.row for record in records}
        for data_source in await asyncio.to_thread(source.data_sources, skipped):
            by_source[data_source].append(evaluation.RowScores("too_long"))
        task, rows = source.maker.task, [one for own in by_source.values() for one in own]
        summary = pb.EvalSummary(
            task_name=task_name,
            model_step=model_step,
            skipped_prompts=len(skipped),
            metrics=evaluation.metrics_of(rows, task),
            by_source={name: evaluation.metrics_of(own, task) for name, own in by_source.items()},
        )
        clock = self._scheduler.clock
        await self._scheduler.mailbox.apply(
            lambda: eval_history.keep(ledger, summary, passing, clock())
        )
        _log(summary)
        return summary


def _log(summary: pb.EvalSummary) -> None:
    metrics = asdict(from_wire(summary.metrics))
    figures = metrics | {f"pass@{k}": value for k, value in metrics["pass_at_k"].items()}
    words = [f"{name}={round(n, 3)}" for name, n in figures.items() if isinstance(n, int | float)]
    fields = {"task_name": summary.task_name, "model_step": summary.model_step, "metrics": metrics}
    log.info(
        "evaluation of %s at model step %d: %s",
        *(summary.task_name, summary.model_step, " ".join(words)),
        extra={"fields": fields},
    )
