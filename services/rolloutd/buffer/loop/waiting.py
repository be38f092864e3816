"""Says in words why the next batch is not there, and decides when a call has waited enough."""

from collections.abc import Sequence
from itertools import chain, islice

from rolloutd.buffer.loop.nodes import serves
from rolloutd.buffer.rules import undelivered
from rolloutd.buffer.rules.admission import may_generate
from rolloutd.buffer.rules.delivery import unexported
from rolloutd.buffer.rules.plan import Plan
from rolloutd.buffer.state.lanes import TRAINER_LANE
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import Weights
from rolloutd.buffer.state.status import Status
from rolloutd.config import Config
from rolloutd.core import limits
from rolloutd.errors import Conflict, DatasetExhausted, Error, Stalled, WeightsNeeded
from rolloutd.v1.worker_pb2 import WorkerClaim

_NAMED = 3


def waiting_for(
    ledger: Ledger,
    plan: Plan | None,
    workers: Sequence[WorkerClaim],
    loading: Weights | None,
    *,
    updating: bool = False,
    evaluating: str = "",
    drawing: Sequence[str] = (),
) -> str:
    """Completes the sentence "The next batch is waiting for ..."."""
    run, running = ledger.run, ledger.total(Status.RUNNING)
    if loading:
        return f"the weights of model step {loading.model_step} to load ({describe(workers)})"
    if plan and not plan.needed and not ledger.drift:
        return _ending(ledger)
    if ledger.drift or run.paused:
        return blocked_by(ledger, workers)
    if plan and (suspended := _suspension(ledger, plan)):
        return f"a new call: {suspended}"
    if plan and not plan.lacking and running and ledger.strategy.shares_gpus:
        return f"{running} interrupted groups to be stored"
    if plan and not plan.lacking and (step := unexported(ledger)):
        return f"batch {step} to be written to export.dir; the log says if that is failing"
    if evaluating and plan and run.requested and not (plan.lacking and running):
        return f"the evaluation of {evaluating} to end"
    if not plan or not plan.lacking or not (run.requested or running):
        if updating and (late := _names(workers, "loading")):
            return f"{late} to load weights, which the trainer's update is waiting for"
        return "the trainer to ask for it"
    if not may_generate(ledger):
        return blocked_by(ledger, workers)
    if (needed := _weights_needed(plan)) is not None:
        return f"the weights of model step {needed}; the engines have step {run.weights.model_step}"
    if not (plan.of_prompts or any(t.draws or t.dataset_ended for t in plan.lacking)):
        return f"{plan.needed - plan.ready} more groups from outside producers"
    if reason := blocked_by(ledger, workers) or outage_of(ledger, *(t.name for t in plan.lacking)):
        return reason
    if drawing and not running:
        return f"task {drawing[0]} to draw prompts"
    rejections = [
        f"; {_outcomes(ledger, task.name)}"
        for task in plan.lacking
        if ledger.task(task.name).tally.filtered_groups
        or ledger.task(task.name).tally.failed_groups
    ]
    due = f"; due: {named}" if (named := due_groups(plan)) else ""
    lacking = f"{plan.needed - plan.ready} more groups, with {running} running"
    return f"{lacking}{due}{''.join(rejections)}"


def due_groups(plan: Plan) -> str:
    """Names the groups that the batch waits for, unless any others would do."""
    lines = [task.line for task in plan.lacking if task.line and task.line.awaits_only_due]
    if not lines or len(lines) < len(plan.lacking):
        return ""
    first = list(islice(chain.from_iterable(line.due() for line in lines), _NAMED))
    others = sum(line.due_count for line in lines) - len(first)
    named = ", ".join(f"group {group.group_id} ({group.tokens:,} tokens so far)" for group in first)
    return f"{named} and {others} more" if others else named


def blocked_by(ledger: Ledger, workers: Sequence[WorkerClaim]) -> str:
    """What keeps anything at all from being generated, or nothing."""
    if ledger.drift:
        return f"a decision: {ledger.drift}"
    if ledger.run.paused:
        return "continue_produce: production is paused"
    if ledger.run.released:
        return (
            f"restore_memory: the workers have released their {' and '.join(ledger.run.released)}"
        )
    if ledger.redis_full:
        return (
            "room in Redis: raise its maxmemory (redis_memory_gb for the embedded one, "
            "REDIS_MAXMEMORY under Compose), or lower retain_batches"
        )
    if (count := ledger.unexported_count) >= limits.UNEXPORTED_GROUPS:
        return f"{count} rejected groups to be written to export.dir; the log says why that fails"
    if not any(serves(worker, ledger.run.weights.version) for worker in workers):
        return f"a worker ({describe(workers)})"
    return ""


def is_halted(ledger: Ledger, plan: Plan | None, workers: Sequence[WorkerClaim]) -> bool:
    """Whether the run stands still for a cause that no faster trainer or engine would remove."""
    if ledger.drift or ledger.run.paused or ledger.redis_full or ledger.outages:
        return True
    if plan and (not plan.needed or _suspension(ledger, plan)):
        return True
    return all(worker.status.state == "failed" for worker in workers)


def outage_of(ledger: Ledger, *task_names: str) -> str:
    return next((ledger.outages[name] for name in task_names if name in ledger.outages), "")


def describe(workers: Sequence[WorkerClaim]) -> str:
    if not workers:
        return "no inference service is connected"
    states = [worker.status.state for worker in workers]
    counts = ", ".join(f"{states.count(state)} {state}" for state in sorted(set(states)))
    errors = (f"; {w.status.name}: {w.status.error}" for w in workers if w.status.error)
    return f"workers: {counts}{next(errors, '')}"


def any_getting_ready(workers: Sequence[WorkerClaim]) -> bool:
    return any(worker.status.state in ("starting", "loading") for worker in workers)


def readying_limit_s(config: Config) -> float:
    """How long a worker may take to start and load, which can exceed `stall_timeout_s`."""
    return config.inference.launch_timeout_s + config.inference.load_timeout_s


def _names(workers: Sequence[WorkerClaim], state: str) -> str:
    names = [worker.status.name for worker in workers if worker.status.state == state]
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    noun = "workers" if len(names) > 1 else "worker"
    return f"{noun} {', '.join(names[:3])}{more}" if names else ""


def reason_to_give_up(
    ledger: Ledger, plan: Plan, idle_s: float, reason: str, *, lacks_rank: bool = False
) -> Error | None:
    """The error that ends the request for the next batch, if it is time for one.

    With `lacks_rank`, one of the trainer's ranks has not asked yet. It may be writing the weights.
    """
    settings, step = ledger.config.production, ledger.run.next_step
    if ledger.drift:
        return Conflict(ledger.drift)
    if not plan.needed:
        return DatasetExhausted(f"there is no batch {step}: every dataset has ended")
    if failed := next(ledger.queue(TRAINER_LANE, Status.FAILED), None):
        place = plan.tasks[0].reserved.index(failed)
        return Stalled(f"batch {step} cannot fill, as prompt {place} failed: {failed.error}")
    if suspended := _suspension(ledger, plan):
        return Stalled(f"batch {step} cannot fill: {suspended}")
    may_be_writing = lacks_rank and idle_s <= ledger.config.inference.load_timeout_s
    if _weights_needed(plan) is not None and may_be_writing:
        return None
    if _weights_needed(plan) is not None and idle_s > settings.weights_wait_s:
        return WeightsNeeded(
            f"batch {step} needs the weights of model step {_weights_needed(plan)}, but the run "
            f"is at step {ledger.run.weights.model_step}. Call update_weights after training, or "
            "set max_staleness to null to only generate data."
        )
    own = (ledger.settings(task.name).stall_timeout_s for task in plan.lacking)
    if idle_s > (limit := max(own, default=settings.stall_timeout_s)):
        return Stalled(f"batch {step} made no progress for {limit:g} s, waiting for {reason}")
    return None


def _ending(ledger: Ledger) -> str:
    """A task that failed more prompts than it delivered has not simply come to its end."""
    lost = 0
    for name in ledger.config.task_by_name:
        task, causes = ledger.task(name), undelivered.by_cause(ledger, name)
        lost += sum(causes.values())
        if causes["failed"] > task.delivered:
            return (
                f"a requeue: task {name} has run out of prompts, as {causes['failed']} of "
                f"{task.drawn} failed, the last with: {task.last_error}"
            )
    return "nothing: every dataset has ended" + (f" ({lost} undelivered)" if lost else "")


def _weights_needed(plan: Plan) -> int | None:
    steps = (task.needs_model_step for task in plan.lacking if task.needs_model_step is not None)
    return max(steps, default=None)


def _suspension(ledger: Ledger, plan: Plan) -> str | None:
    for task in plan.lacking:
        if error := ledger.task(task.name).draw_error:
            return f"task {task.name} is suspended, as it cannot draw prompts: {error}"
        if ledger.task(task.name).suspended:
            cause = "too many groups in a row were filtered or failed"
            return f"a task is suspended, as {cause}; {_outcomes(ledger, task.name)}"
    return None


def _outcomes(ledger: Ledger, task_name: str) -> str:
    task = ledger.task(task_name)
    tally = task.tally
    generated = tally.kept_groups + tally.filtered_groups + tally.failed_groups
    error = f", the last with: {task.last_error}" if tally.failed_groups else ""
    return (
        f"task {task_name} generated {generated} groups: {tally.kept_groups} kept, "
        f"{tally.filtered_groups} filtered, {tally.failed_groups} failed{error}"
    )
