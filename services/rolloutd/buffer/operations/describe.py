"""Describes a run, and a group in it."""

from rolloutd.buffer.loop.scheduler import Scheduler
from rolloutd.buffer.rules import eval_history, undelivered
from rolloutd.buffer.rules.plan import dataset_ended
from rolloutd.buffer.state.lanes import task_lane
from rolloutd.buffer.state.records import GroupRecord
from rolloutd.buffer.state.staleness import staleness
from rolloutd.buffer.state.status import Status
from rolloutd.core.group import wire_status
from rolloutd.v1 import buffer_pb2 as pb


def describe_run(scheduler: Scheduler) -> pb.GetStatusResponse:
    ledger = scheduler.ledger
    run = ledger.run
    tasks = {}
    for name, settings in ledger.config.task_by_name.items():
        task, source = ledger.task(name), scheduler.sources.get(name)
        source = None if settings.dataset.is_endless else source
        tasks[name] = pb.TaskStatus(
            counts={status.value: ledger.count(task_lane(name), status) for status in Status},
            epoch=task.cursor.epoch,
            position=task.cursor.position,
            dataset_ended=dataset_ended(ledger, name),
            skipped_prompts=task.cursor.skipped,
            suspended=task.suspended,
            last_error=task.last_error,
            undelivered_prompts={c: n for c, n in undelivered.by_cause(ledger, name).items() if n},
            rows=len(source.files) + len(ledger.prompts(name).added) if source else 0,
            drawn_prompts=task.drawn,
            delivered_groups=task.delivered,
            **settings.sampling.model_dump(include={"temperature", "top_p", "top_k", "max_tokens"}),
        )
    paths = {run.weights.path, (scheduler.weight_sync.loading or run.weights).path}
    paths |= {worker.loading_path for worker in scheduler.fleet.workers}
    return pb.GetStatusResponse(
        run=ledger.config.run,
        model=ledger.config.model,
        strategy=ledger.config.production.strategy,
        model_step=run.weights.model_step,
        train_step=run.train_step,
        paused=run.paused,
        released=run.released,
        waiting_for=scheduler.progress.waiting_for,
        limited_by=scheduler.bottleneck.part,
        counts={status.value: ledger.total(status) for status in Status},
        tasks=tasks,
        workers=[worker.status for worker in scheduler.fleet.workers],
        lora=ledger.config.inference.lora,
        lost_workers=scheduler.roster.lost,
        update_error=scheduler.weight_sync.update_error,
        evaluated_at=max((last.finished_at for last in eval_history.newest(ledger)), default=None),
        weights_version=run.weights.version,
        weights_paths=sorted(paths - {""}),
        waiting_s=scheduler.clock() - run.requested_at
        if run.requested and run.requested_at
        else None,
    )


def describe_group(group: GroupRecord, next_step: int) -> pb.GroupSummary:
    return pb.GroupSummary(
        group_id=group.group_id,
        task_name=group.task_name,
        status=wire_status(group.status),
        staleness=staleness(group, next_step),
        reward_mean=group.reward_mean,
        response_tokens=group.tokens,
        attempts=group.attempts,
        created_at=group.created_at,
        train_step=group.train_step,
        error=group.error,
        row=group.row,
        epoch=group.epoch,
    )
