"""The messages of one Evaluate call: progress, then groups, then the metrics."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing

from rolloutd.buffer.api.grpc.group_stream import group_messages
from rolloutd.buffer.leadership import Term
from rolloutd.buffer.loop import waiting
from rolloutd.buffer.loop.scheduler import Scheduler
from rolloutd.buffer.rules import call_prompts, evaluation
from rolloutd.buffer.state.ledger import eval_lane
from rolloutd.buffer.state.records import GroupRecord
from rolloutd.buffer.state.status import Status
from rolloutd.buffer.store import codec
from rolloutd.errors import Conflict, Stalled
from rolloutd.v1 import buffer_pb2 as pb
from rolloutd.v1 import rollout_pb2

_PROGRESS_S = 0.5


async def eval_stream(term: Term, request: pb.EvaluateRequest) -> AsyncGenerator[bytes]:
    scheduler, ledger = term.scheduler, term.scheduler.ledger
    asked = await asyncio.to_thread(term.datasets.evaluation_of, request.task_name)

    def begin() -> None:
        if ledger.run.paused or ledger.run.released or ledger.changed:
            # The call that would end this could not come while the evaluation holds the weights.
            raise Conflict(f"the evaluation would wait for {waiting.blocked_by(ledger, [])}")
        call_prompts.begin_evaluation(ledger, asked, scheduler.clock(), scheduler.fleet.void_lease)
        scheduler.note_progress()

    def finished() -> bool:
        return not call_prompts.left_to_evaluate(ledger, asked.task_name)

    async with AsyncExitStack() as sending:
        async with term.control.serial.held():  # No update can come between.
            await scheduler.mailbox.apply(begin)
            scheduler.evaluating = asked.task_name
            try:
                while not await scheduler.mailbox.until(finished, _PROGRESS_S):
                    progress = _progress(scheduler, asked)
                    yield pb.EvaluateResponse(progress=progress).SerializeToString()
            finally:
                scheduler.evaluating = ""
            # The next turn may discard these groups while they are still being sent.
            limit_s = ledger.config.production.stall_timeout_s
            await sending.enter_async_context(scheduler.store.payloads.hold(limit_s))
            records, model_step = (
                ledger.lane(eval_lane(asked.task_name)),
                ledger.run.weights.model_step,
            )
        async with aclosing(_results(term, request, asked, records, model_step)) as messages:
            async for message in messages:
                yield message


async def _results(
    term: Term,
    request: pb.EvaluateRequest,
    asked: call_prompts.CallPrompts,
    records: Sequence[GroupRecord],
    model_step: int,
) -> AsyncGenerator[bytes]:
    pass_reward = request.pass_reward if request.HasField("pass_reward") else 1
    by_source, payloads = defaultdict(list), term.scheduler.store.payloads

    def serialize(record: GroupRecord, stored: Mapping[str, bytes]) -> list[bytes]:
        data = b"".join(codec.serialized(record, stored, model_step + 1))
        outcome = evaluation.outcome_of(rollout_pb2.Group.FromString(data), pass_reward)
        by_source[outcome.data_source].append(outcome)
        return [data]

    async with aclosing(group_messages(payloads, records, serialize)) as messages:
        async for message in messages:
            yield message
    summary = pb.EvalSummary(
        task_name=asked.task_name,
        model_step=model_step,
        skipped_prompts=len(term.datasets.sources[asked.task_name].files) - len(records),
        metrics=evaluation.metrics_of([outcome for own in by_source.values() for outcome in own]),
        by_source={source: evaluation.metrics_of(own) for source, own in by_source.items()},
    )
    yield pb.EvaluateResponse(summary=summary).SerializeToString()


def _progress(scheduler: Scheduler, asked: call_prompts.CallPrompts) -> pb.Progress:
    """Raises Stalled if it is time to give up."""
    ledger, name, needed = scheduler.ledger, asked.task_name, len(asked.prompts)
    left, running = (
        call_prompts.left_to_evaluate(ledger, name),
        ledger.count(eval_lane(name), Status.RUNNING),
    )
    reason = (
        waiting.blocked_by(ledger, scheduler.fleet.workers)
        or f"{left} more groups, with {running} running"
    )
    if scheduler.idle_s > (limit := ledger.config.production.stall_timeout_s):
        raise Stalled(f"the evaluation made no progress for {limit:g} s, waiting for {reason}")
    return pb.Progress(ready=needed - left, needed=needed, running=running, waiting_for=reason)
