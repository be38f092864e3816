"""The results of past evaluations, and which eval tasks are due to run by themselves."""

from collections.abc import Iterable

from rolloutd.buffer.rules import history
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import EvalRecord
from rolloutd.config.section import suggest
from rolloutd.errors import NotFound
from rolloutd.v1.buffer_pb2 import EvalSummary, PastEvaluation

_SOURCES_KEPT = 100


def keep(ledger: Ledger, summary: EvalSummary, pass_reward: float, now: float) -> None:
    """Replaces the task's result for that model step. Keeps only its largest sources."""
    name, step, by_source = summary.task_name, summary.model_step, summary.by_source
    sources = sorted(by_source, key=lambda source: (-by_source[source].groups, source))
    result = PastEvaluation(
        task_name=name,
        model_step=step,
        pass_reward=pass_reward,
        finished_at=ledger.run.unix_time(now),
        skipped_prompts=summary.skipped_prompts,
        metrics=summary.metrics,
        by_source={source: by_source[source] for source in sources[:_SOURCES_KEPT]},
    )
    ledger.put_evaluation(EvalRecord(name, step, result.finished_at, result.SerializeToString()))
    history.note_evaluation(ledger, result)
    for model_step in list(ledger.evaluations[name])[: -ledger.config.production.history_steps]:
        ledger.delete_evaluation(name, model_step)


def forget_from(ledger: Ledger, model_step: int) -> None:
    """Deletes the results of this step and later ones, whose weights the run has left behind."""
    for name, by_step in ledger.evaluations.items():
        for later in [step for step in by_step if step >= model_step]:
            ledger.delete_evaluation(name, later)


def kept(ledger: Ledger, task_name: str) -> list[EvalRecord]:
    """By model step, and then by task. With no name, those of every task."""
    names = sorted({*ledger.evaluations, *(task.name for task in ledger.config.eval_tasks)})
    if task_name and task_name not in names:
        hint = suggest(task_name, names) if names else "the config has no eval_tasks"
        raise NotFound(f"there is no eval task {task_name!r:.100}; {hint}")
    chosen = (ledger.evaluations.get(name, {}) for name in ([task_name] if task_name else names))
    return sorted((one for own in chosen for one in own.values()), key=lambda one: one.model_step)


def newest(ledger: Ledger) -> list[EvalRecord]:
    """The last result of each task that has one."""
    return [next(reversed(own.values())) for own in ledger.evaluations.values() if own]


def results(records: Iterable[EvalRecord]) -> list[PastEvaluation]:
    return [PastEvaluation.FromString(record.result) for record in records]


def due(ledger: Ledger) -> list[str]:
    """The eval tasks that have no result since the last multiple of their `every_model_steps`.

    A new run is evaluated only once it is asked for a batch. Until then, its trainer may still
    replace the weights, and would have to wait for the evaluation to do so.
    """
    run = ledger.run
    if not (run.train_step or run.requested):
        return []
    last = {record.task_name: record.model_step for record in newest(ledger)}
    return [
        task.name
        for task in ledger.config.eval_tasks
        if (every := task.every_model_steps)
        and last.get(task.name, -1) // every < run.weights.model_step // every
    ]
