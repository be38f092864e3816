"""Describes a run."""

from rolloutd.buffer.rules.plan import dataset_ended
from rolloutd.buffer.rules.status import Status
from rolloutd.buffer.scheduler import Scheduler
from rolloutd.v1 import buffer_pb2 as pb


def describe_run(scheduler: Scheduler) -> pb.GetStatusResponse:
    ledger = scheduler.ledger
    run = ledger.run
    tasks = {}
    for name in ledger.config.task_by_name:
        task = ledger.task(name)
        tasks[name] = pb.TaskStatus(
            counts={status.value: ledger.count(name, status) for status in Status},
            epoch=task.cursor.epoch,
            position=task.cursor.position,
            dataset_ended=dataset_ended(ledger, name),
            skipped_prompts=task.cursor.skipped,
            suspended=task.suspended,
            last_error=task.last_error,
        )
    paths = {run.weights.path, (scheduler.loading or run.weights).path}
    paths |= {worker.loading_path for worker in scheduler.fleet.workers}
    return pb.GetStatusResponse(
        run=ledger.config.run,
        strategy=ledger.config.production.strategy,
        model_step=run.weights.model_step,
        train_step=run.train_step,
        paused=run.paused,
        waiting_for=scheduler.progress.waiting_for,
        counts={status.value: ledger.total(status) for status in Status},
        tasks=tasks,
        workers=[worker.status for worker in scheduler.fleet.workers],
        weights_version=run.weights.version,
        weights_paths=sorted(paths - {""}),
    )
