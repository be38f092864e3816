"""The buffer's Prometheus metrics, read from the run at each scrape. Labels are bounded."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rolloutd.buffer.leadership import Leadership
from rolloutd.buffer.run import Run
from rolloutd.core.results import LIMITING_PARTS, from_wire
from rolloutd.v1.buffer_pb2 import BatchStats, GetStatusResponse, PastEvaluation

_TALLIES = {
    "produced_tokens": "Response tokens stored.",
    "discarded_tokens": "Stored tokens given up: expired, restarted, filtered or failed.",
    "produced_samples": "Rollouts generated and judged.",
    "filtered_samples": "Rollouts of filtered groups.",
    "failed_samples": "Rollouts of failed groups.",
}
_OF_LAST_BATCH = {
    "reward_mean": ("reward_mean", "The mean reward"),
    "staleness_mean": ("staleness_mean", "The mean staleness"),
    "step_seconds": ("step_time_s", "The time since the batch before"),
    "wait_seconds": ("wait_time_s", "The time that the trainer waited"),
    "group_gen_p50_seconds": ("group_gen_p50_s", "The median time to generate a group"),
    "group_gen_p99_seconds": ("group_gen_p99_s", "The 99th percentile time to generate a group"),
}
_OF_EVALUATION = {
    "accuracy": "The fraction of rollouts that passed",
    "reward_mean": "The mean reward",
    "response_tokens_mean": "The mean length of a rollout",
    "truncated_fraction": "The fraction of rollouts that were cut off",
    "failed_groups": "The groups that failed",
}


class BufferMetrics(Collector):
    def __init__(self, leadership: Leadership) -> None:
        self._leadership = leadership

    def collect(self) -> Iterator[Metric]:
        leading = self._leadership.leading
        yield GaugeMetricFamily("rolloutd_leader", "1 if this process schedules the run.", leading)
        if leading:
            run = self._leadership.current_run
            yield from _of_status(run.status())
            yield from _of_counters(run)
            yield from _of_evaluations(run.newest_evaluations())


def _labelled(
    name: str, meaning: str, labels: str, values: Mapping[Any, Any], kind: Any = GaugeMetricFamily
) -> Metric:
    """A key of `values` is a label's value, or a tuple of them. A value of None is left out."""
    family = kind(f"rolloutd_{name}", meaning, labels=labels.split())
    for key, value in values.items():
        if value is not None:
            family.add_metric(key if isinstance(key, tuple) else [key], value)
    return family  # type: ignore[no-any-return]


def _of_status(status: GetStatusResponse) -> Iterator[Metric]:
    yield GaugeMetricFamily("rolloutd_train_step", "The last batch taken.", status.train_step)
    yield GaugeMetricFamily("rolloutd_model_step", "The step of the weights.", status.model_step)
    yield GaugeMetricFamily("rolloutd_paused", "1 if production is paused.", status.paused)
    yield GaugeMetricFamily(
        "rolloutd_waiting_seconds", "How long the trainer has waited so far.", status.waiting_s
    )
    is_failing, lost = bool(status.history_error), status.history_lost_rollouts
    yield GaugeMetricFamily(
        "rolloutd_history_failing", "1 if the history cannot be written.", is_failing
    )
    yield CounterMetricFamily(
        "rolloutd_history_lost_rollouts", "Rollouts not in the history.", lost
    )
    tasks = status.tasks.items()
    groups = {(name, state): n for name, task in tasks for state, n in task.counts.items()}
    yield _labelled("groups", "Groups held.", "task status", groups)
    suspended = {name: task.suspended for name, task in tasks}
    yield _labelled("suspended", "1 if a task is suspended.", "task", suspended)
    found = Counter(worker.state for worker in status.workers)
    states = {one: found[one] for one in ("starting", "loading", "ready", "released", "failed")}
    yield _labelled("workers", "Workers by state.", "state", states)
    parts = {part: part == status.limited_by for part in LIMITING_PARTS}
    yield _labelled("limited_by", "1 for what limits the run.", "part", parts)


def _of_counters(run: Run) -> Iterator[Metric]:
    yield GaugeMetricFamily("rolloutd_redis_full", "1 if Redis has no room.", run.redis_full)
    tasks = run.config.task_by_name
    for field, meaning in _TALLIES.items():
        tallies = {name: run.lifetime_tally(name, field) for name in tasks}
        yield _labelled(field, meaning, "task", tallies, CounterMetricFamily)
    prompts = {(t, cause): n for t in tasks for cause, n in run.undelivered_prompts(t).items()}
    meaning = "Prompts that no batch will deliver in their epoch."
    yield _labelled("undelivered_prompts", meaning, "task cause", prompts)
    stats = from_wire(BatchStats.FromString(run.last_batch.stats if run.last_batch else b""))
    for metric, (field, meaning) in _OF_LAST_BATCH.items():
        figures = {name: getattr(own, field) for name, own in stats.task_results.items()}
        yield _labelled(f"batch_{metric}", f"{meaning}, in the last batch.", "task", figures)


def _of_evaluations(newest: list[PastEvaluation]) -> Iterator[Metric]:
    def gauge(name: str, meaning: str, labels: str, values: Mapping[Any, Any]) -> Metric:
        return _labelled(f"eval_{name}", f"{meaning}, in the newest evaluation.", labels, values)

    results = {result.task_name: from_wire(result) for result in newest}.items()
    for field, meaning in _OF_EVALUATION.items():
        yield gauge(field, meaning, "task", {t: getattr(own.metrics, field) for t, own in results})
    steps = {task: own.model_step for task, own in results}
    yield gauge("model_step", "The step of the weights", "task", steps)
    passes = {(t, str(k)): rate for t, own in results for k, rate in own.metrics.pass_at_k.items()}
    yield gauge("pass_at_k", "The chance that one of k rollouts passes", "task k", passes)
    sources = {(t, name): its.accuracy for t, own in results for name, its in own.by_source.items()}
    yield gauge("source_accuracy", "The accuracy on one data_source", "task source", sources)
