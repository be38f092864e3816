"""Batches as stored facts: which step may be asked for, and taking it."""

from collections import Counter
from dataclasses import dataclass
from itertools import islice

from msgspec.structs import replace

from rolloutd.buffer.rules import call_prompts, draws, history, lifecycle, prompts, redraws
from rolloutd.buffer.rules.call_prompts import CallPrompts
from rolloutd.buffer.rules.plan import Plan, TaskPlan
from rolloutd.buffer.rules.stats import Stopwatch, batch_stats
from rolloutd.buffer.state.lanes import task_lane
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import BatchRecord, GroupRecord, RunRecord
from rolloutd.buffer.state.staleness import first_trainable_step
from rolloutd.buffer.state.status import Status
from rolloutd.config import Config
from rolloutd.core import limits
from rolloutd.errors import Conflict, InvalidRequest, LimitExceeded

_WAYS_OUT = (
    "Call start(fresh=True) to begin again, start(model_step=..., path=...) to go on from the "
    "trainer's weights, or resume(name, replace=True) to go back to a checkpoint."
)


@dataclass(frozen=True)
class BatchRequest:
    train_step: int
    batch_size: int
    prompts: CallPrompts | None = None
    world: int = 1  # How many ranks ask for it.


@dataclass(frozen=True)
class Delivery:
    batch: BatchRecord
    groups: list[GroupRecord]
    replayed: bool


def delivery_of(ledger: Ledger, batch: BatchRecord, *, replayed: bool) -> Delivery:
    groups = [replace(ledger.groups[i], status=Status.COMPLETED) for i in batch.group_ids]
    return Delivery(batch, groups, replayed)


def request_batch(
    ledger: Ledger, asked: BatchRequest, now: float, void: lifecycle.VoidLease, *, joins: bool
) -> BatchRecord | None:
    """Returns the step's batch if it was taken before. Otherwise asks for it to be produced.

    `joins` says that another call is already waiting for the next batch.
    """
    train_step, batch_size = asked.train_step, asked.batch_size
    for name, value in ("batch_size", batch_size), ("train_step", train_step):
        if value < 1:
            raise InvalidRequest(f"{name} must be at least 1, not {value}")
    run = ledger.run
    batch = ledger.batches.get(train_step)
    if batch is None and train_step != run.next_step:
        problem = "would skip a step" if train_step > run.next_step else "is no longer kept"
        raise Conflict(
            f"train_step {train_step} {problem}: the next one is {run.next_step}. {_WAYS_OUT}"
        )
    if batch or joins:
        _check_is_repeat(asked, batch or run)
    if batch is None and not joins:
        _check_size(ledger.config, batch_size)
        if ledger.drift:
            raise Conflict(ledger.drift)
        call_prompts.choose_prompts(ledger, asked.prompts, now, void)
        run.requested_at = run.requested_at if run.requested else now
        run.batch_size, run.requested = batch_size, True
        draws.lift_suspensions(ledger)
    return batch


def give_up(ledger: Ledger) -> None:
    """Withdraws the request for the next batch, when its calls have been told that it fails."""
    ledger.run.requested = False


def _check_is_repeat(asked: BatchRequest, earlier: BatchRecord | RunRecord) -> None:
    if (asked.prompts.digest if asked.prompts else "") != earlier.prompts_digest:
        difference = "other prompts" if earlier.prompts_digest else "no prompts"
    elif asked.batch_size != earlier.batch_size:
        difference = f"batch_size {earlier.batch_size}, not {asked.batch_size}"
    else:
        return
    raise Conflict(f"train_step {asked.train_step} was asked for with {difference}. {_WAYS_OUT}")


def _check_size(config: Config, batch_size: int) -> None:
    if batch_size > limits.BATCH_SIZE:
        raise LimitExceeded(f"batch_size {batch_size} is over the limit of {limits.BATCH_SIZE}")
    if (held := batch_size * _batches_held(config)) > limits.HELD_GROUPS:
        raise LimitExceeded(
            f"with batch_size {batch_size}, the buffer could come to hold {held} groups, over the "
            f"limit of {limits.HELD_GROUPS}. Lower max_buffered_batches or retain_batches."
        )


def check_steering(ledger: Ledger, steered: Config) -> None:
    """Refuses a change under which the trainer's next call would be refused."""
    if _batches_held(steered) > _batches_held(ledger.config):
        last = ledger.batches.get(ledger.run.train_step)
        _check_size(steered, ledger.run.batch_size or (last.batch_size if last else 1))


def _batches_held(config: Config) -> int:
    buffered = max(own.max_buffered_batches for own in config.task_production.values())
    return buffered + config.production.retain_batches


def can_take(ledger: Ledger, plan: Plan) -> bool:
    must_be_idle = ledger.strategy.shares_gpus or plan.of_prompts
    busy = must_be_idle and ledger.total(Status.RUNNING) > 0
    return plan.needed > 0 and not (plan.lacking or busy or ledger.drift or unexported(ledger))


def unexported(ledger: Ledger) -> int | None:
    """The step of a batch that is not on disk yet, and that the next batch would push out."""
    if ledger.config.export is None:
        return None
    leaving = sorted(ledger.batches, reverse=True)[ledger.config.production.retain_batches - 1 :]
    return next((step for step in leaving if not ledger.batches[step].exported), None)


def check_exported(ledger: Ledger) -> None:
    """Refuses a rewind that another caller's batch has overtaken."""
    if ledger.config.export and not all(batch.exported for batch in ledger.batches.values()):
        raise Conflict(
            f"batch {ledger.run.train_step} was taken meanwhile, and is not exported yet. Stop "
            "whatever takes batches, and repeat the call."
        )


def mark_exported(ledger: Ledger, batch: BatchRecord) -> None:
    if ledger.batches.get(batch.train_step) is batch:  # Otherwise the run was rewound.
        ledger.put_batch(replace(batch, exported=True))


def take_batch(ledger: Ledger, plan: Plan, stopwatch: Stopwatch, now: float) -> BatchRecord:
    """Takes the next batch. Expiry must have run since the last change to the ledger."""
    run = ledger.run
    delivered = {task.name: _choose(ledger, task) for task in plan.tasks}
    groups = [group for of_task in delivered.values() for group in of_task]
    for group in groups:
        ledger.put(replace(group, status=Status.ARCHIVED, train_step=run.next_step))
    for name, of_task in delivered.items():
        prompts.note_batch(ledger, name, of_task)
    run.train_step, run.requested = run.next_step, False
    lifecycle.expire(ledger)

    batch = BatchRecord(
        train_step=run.train_step,
        model_step=run.weights.model_step,
        batch_size=plan.batch_size,
        group_ids=tuple(group.group_id for group in groups),
        trainable_from={
            name: first_trainable_step(run.train_step, ledger.settings(name)) for name in delivered
        },
        stats=batch_stats(ledger, delivered, stopwatch, now).SerializeToString(),
        taken_at=run.unix_time(now),
        prompts_digest=run.prompts_digest,
        drawn=dict(Counter(g.task_name for g in groups if g.policy.drawn)),
        rows=redraws.rows_of(ledger, delivered),
    )
    ledger.put_batch(batch)
    history.note_step(ledger, batch)
    run.taken_at = now
    if plan.of_prompts:  # The number of a call's prompts is not the size of the tasks' batches.
        run.prompts_digest, run.batch_size = "", None
    stopwatch.reset()
    ledger.reset_tallies()
    for task in plan.tasks:
        record = ledger.task(task.name)
        record.carry, record.tail_batch = task.carry, False
    for train_step in sorted(ledger.batches)[: -ledger.config.production.retain_batches]:
        for group_id in ledger.delete_batch(train_step).group_ids:
            ledger.delete(group_id)
    return batch


def _choose(ledger: Ledger, task: TaskPlan) -> list[GroupRecord]:
    if task.line:
        return task.line.next_batch()
    reserved = {group.group_id for group in task.reserved}
    others = (
        g
        for g in ledger.queue(task_lane(task.name), Status.COMPLETED)
        if g.group_id not in reserved
    )
    return [*task.reserved, *islice(others, task.share - len(reserved))]
