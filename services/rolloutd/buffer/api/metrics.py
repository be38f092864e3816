"""The buffer's Prometheus metrics, read from the run at each scrape. Labels are bounded."""

from collections import Counter
from collections.abc import Iterator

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


def _of_status(status: GetStatusResponse) -> Iterator[Metric]:
    yield GaugeMetricFamily("rolloutd_train_step", "The last batch taken.", status.train_step)
    yield GaugeMetricFamily("rolloutd_model_step", "The step of the weights.", status.model_step)
    yield GaugeMetricFamily("rolloutd_paused", "1 if production is paused.", status.paused)
    yield GaugeMetricFamily(
        "rolloutd_waiting_seconds", "How long the trainer has waited so far.", status.waiting_s
    )
    groups = GaugeMetricFamily("rolloutd_groups", "Groups held.", labels=["task", "status"])
    suspended = GaugeMetricFamily(
        "rolloutd_suspended", "1 if a task is suspended.", labels=["task"]
    )
    for name, task in status.tasks.items():
        suspended.add_metric([name], task.suspended)
        for state, count in task.counts.items():
            groups.add_metric([name, state], count)
    workers = GaugeMetricFamily("rolloutd_workers", "Workers by state.", labels=["state"])
    states = Counter(worker.state for worker in status.workers)
    for state in "starting", "loading", "ready", "released", "failed":
        workers.add_metric([state], states[state])
    limit = GaugeMetricFamily("rolloutd_limited_by", "1 for what limits the run.", labels=["part"])
    for part in LIMITING_PARTS:
        limit.add_metric([part], part == status.limited_by)
    yield from (groups, suspended, workers, limit)


def _of_counters(run: Run) -> Iterator[Metric]:
    yield GaugeMetricFamily("rolloutd_redis_full", "1 if Redis has no room.", run.redis_full)
    for field, meaning in _TALLIES.items():
        counter = CounterMetricFamily(f"rolloutd_{field}", meaning, labels=["task"])
        for name in run.config.task_by_name:
            counter.add_metric([name], run.lifetime_tally(name, field))
        yield counter
    prompts = GaugeMetricFamily(
        "rolloutd_undelivered_prompts",
        "Prompts that no batch will deliver in their epoch.",
        labels=["task", "cause"],
    )
    for name in run.config.task_by_name:
        for cause, count in run.undelivered_prompts(name).items():
            prompts.add_metric([name, cause], count)
    yield prompts
    last = run.last_batch
    stats = from_wire(BatchStats.FromString(last.stats if last else b""))
    for metric, (field, meaning) in _OF_LAST_BATCH.items():
        gauge = GaugeMetricFamily(
            f"rolloutd_batch_{metric}", f"{meaning}, in the last batch.", labels=["task"]
        )
        for name, own in stats.task_results.items():
            if (value := getattr(own, field)) is not None:
                gauge.add_metric([name], value)
        yield gauge


def _of_evaluations(newest: list[PastEvaluation]) -> Iterator[Metric]:
    def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
        text = f"{meaning}, in the newest evaluation."
        return GaugeMetricFamily(f"rolloutd_eval_{name}", text, labels=["task", *labels])

    figures = {field: gauge(field, meaning) for field, meaning in _OF_EVALUATION.items()}
    steps = gauge("model_step", "The step of the weights")
    passes = gauge("pass_at_k", "The chance that one of k rollouts passes", "k")
    sources = gauge("source_accuracy", "The accuracy on one data_source", "source")
    for result in map(from_wire, newest):
        name = result.task_name
        steps.add_metric([name], result.model_step)
        for field, family in figures.items():
            if (value := getattr(result.metrics, field)) is not None:
                family.add_metric([name], value)
        for k, value in result.metrics.pass_at_k.items():
            passes.add_metric([name, str(k)], value)
        for source, own in result.by_source.items():
            if own.accuracy is not None:
                sources.add_metric([name, source], own.accuracy)
    yield from (*figures.values(), steps, passes, sources)
