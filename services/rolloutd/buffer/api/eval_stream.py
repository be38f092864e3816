"""The messages of one Evaluate call: progress, then groups, then the metrics."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing

from rolloutd.buffer import groups, waiting
from rolloutd.buffer.api.group_stream import group_messages
from rolloutd.buffer.leadership import Term
from rolloutd.buffer.rules import errands, evaluation
from rolloutd.buffer.rules.ledger import EVAL_LANE
from rolloutd.buffer.rules.records import GroupRecord
from rolloutd.buffer.rules.status import Status
from rolloutd.buffer.scheduler import Scheduler
from rolloutd.errors import Conflict, Stalled
from rolloutd.v1 import buffer_pb2 as pb
from rolloutd.v1 import rollout_pb2

_PROGRESS_S = 0.5


async def eval_stream(term: Term, request: pb.EvaluateRequest) -> AsyncGenerator[bytes]:
    scheduler, ledger = term.scheduler, term.scheduler.ledger
    errand = await asyncio.to_thread(term.inputs.evaluation_of, request.task_name)

    def begin() -> None:
        if ledger.run.paused or ledger.run.released or ledger.changed:
            # The call that would end this could not come while the evaluation holds the weights.
            raise Conflict(f"the evaluation would wait for {waiting.hindrance(ledger, [])}")
        errands.begin_evaluation(ledger, errand, scheduler.clock(), scheduler.fleet.void_lease)
        scheduler.note_progress()

    def finished() -> bool:
        return not errands.left_to_evaluate(ledger)

    async with term.control.turns.held():  # No update can come between.
        await scheduler.mailbox.apply(begin)
        scheduler.evaluating = True
        try:
            while not await scheduler.mailbox.until(finished, _PROGRESS_S):
                progress = _progress(scheduler, len(errand.prompts))
                yield pb.EvaluateResponse(progress=progress).SerializeToString()
        finally:
            scheduler.evaluating = False
        records, model_step = ledger.lane(EVAL_LANE), ledger.run.weights.model_step

    pass_reward = request.pass_reward if request.HasField("pass_reward") else 1
    by_source = defaultdict(list)

    def serialize(record: GroupRecord, payloads: Mapping[str, bytes]) -> list[bytes]:
        data = b"".join(groups.serialized(record, payloads, model_step + 1))
        outcome = evaluation.outcome_of(rollout_pb2.Group.FromString(data), pass_reward)
        by_source[outcome.data_source].append(outcome)
        return [data]

    async with aclosing(group_messages(scheduler.store.payloads, records, serialize)) as messages:
        async for message in messages:
            yield message
    summary = pb.EvalSummary(
        task_name=errand.task_name,
        model_step=model_step,
        skipped_prompts=len(term.inputs.sources[errand.task_name].files) - len(records),
        metrics=evaluation.metrics_of([outcome for own in by_source.values() for outcome in own]),
        by_source={source: evaluation.metrics_of(own) for source, own in by_source.items()},
    )
    yield pb.EvaluateResponse(summary=summary).SerializeToString()


def _progress(scheduler: Scheduler, needed: int) -> pb.Progress:
    """Raises Stalled if it is time to give up."""
    ledger = scheduler.ledger
    left, running = errands.left_to_evaluate(ledger), ledger.count(EVAL_LANE, Status.RUNNING)
    reason = (
        waiting.hindrance(ledger, scheduler.fleet.workers)
        or f"{left} more groups, with {running} running"
    )
    if scheduler.idle_s > (limit := ledger.config.production.stall_timeout_s):
        raise Stalled(f"the evaluation made no progress for {limit:g} s, waiting for {reason}")
    return pb.Progress(ready=needed - left, needed=needed, running=running, waiting_for=reason)
