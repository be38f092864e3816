"""The statistics of a batch. `proto/rolloutd/v1/buffer.proto` defines each of them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import deepcopy
from statistics import fmean

from rolloutd.buffer.state.lanes import task_lane
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import GroupRecord
from rolloutd.buffer.state.staleness import first_trainable_step, staleness
from rolloutd.buffer.state.status import Status
from rolloutd.core.results import NAMED_FIGURES
from rolloutd.core.rewards import are_mixed, filled_in
from rolloutd.v1.buffer_pb2 import BatchStats

_MOST_PARTS = 64
_WHOLE_RUN = None  # In place of a task's name.


class Stopwatch:
    """Time spent producing and pausing since the last batch, for each task and for the run."""

    def __init__(self) -> None:
        self.producing_s: Counter[str | None] = Counter()
        self.pausing_s: Counter[str | None] = Counter()
        self._producing: Collection[str] = ()
        self._pausing: Collection[str] = ()
        self._since = 0.0

    def advance(self, now: float) -> None:
        elapsed, self._since = max(0, now - self._since), now
        for total, tasks in (self.producing_s, self._producing), (self.pausing_s, self._pausing):
            if tasks:
                total.update(dict.fromkeys((_WHOLE_RUN, *tasks), elapsed))

    def watch(self, producing: Collection[str], pausing: Collection[str]) -> None:
        """Names the tasks that the time until the next `advance` counts for."""
        self._producing, self._pausing = producing, pausing

    def reset(self) -> None:
        self.producing_s.clear()
        self.pausing_s.clear()


def batch_stats(
    ledger: Ledger, delivered: Mapping[str, Sequence[GroupRecord]], stopwatch: Stopwatch, now: float
) -> BatchStats:
    """Call this once the batch has left the buffer, and before the tallies are reset."""
    stats = _stats(ledger, delivered, stopwatch, _WHOLE_RUN)
    for name, groups in delivered.items():
        is_whole_run = list(ledger.run.tasks) == [name]
        own = deepcopy(stats) if is_whole_run else _stats(ledger, {name: groups}, stopwatch, name)
        stats.task_results[name].CopyFrom(own)
    run = ledger.run
    for own in (stats, *stats.task_results.values()):
        own.wait_time_s = max(0, now - (run.requested_at or now))
        if run.taken_at is not None:
            own.step_time_s = max(0, now - run.taken_at)
    return stats


def _stats(
    ledger: Ledger,
    delivered: Mapping[str, Sequence[GroupRecord]],
    stopwatch: Stopwatch,
    task_name: str | None,
) -> BatchStats:
    names = ledger.config.task_by_name if task_name is _WHOLE_RUN else delivered

    def left(status: Status) -> int:
        return sum(ledger.count(task_lane(name), status) for name in names)

    tallies = [ledger.task(name).tally for name in names]
    stats = BatchStats(
        leftover_init=left(Status.INIT),
        leftover_running=left(Status.RUNNING),
        leftover_completed=left(Status.COMPLETED),
        leftover_aborted=left(Status.ABORTED),
        leftover_expired=left(Status.EXPIRED),
        produced_samples=sum(tally.produced_samples for tally in tallies),
        produced_tokens=sum(tally.produced_tokens for tally in tallies),
        failed_samples=sum(tally.failed_samples for tally in tallies),
        filtered_samples=sum(tally.filtered_samples for tally in tallies),
        raw_rewards_sum=sum(tally.raw_rewards_sum for tally in tallies),
        raw_rewards_count=sum(tally.raw_rewards_count for tally in tallies),
        discarded_tokens=sum(tally.discarded_tokens for tally in tallies),
        produce_time_s=stopwatch.producing_s[task_name],
        task_batch_sizes={name: len(groups) for name, groups in delivered.items()},
    )
    if ledger.strategy.over_samples:
        stats.group_gen_pause_time_s = stopwatch.pausing_s[task_name]
    if groups := [group for of_task in delivered.values() for group in of_task]:
        ages = [staleness(group, ledger.run.train_step) for group in groups]
        stats.staleness_mean, stats.staleness_max = fmean(ages), max(ages)
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        stats.masked_tokens = sum(_masked_tokens(ledger, group) for group in groups)
        stats.sequences_mean = fmean([len(r.lengths) or 1 for r in rollouts])
        stats.response_tokens_mean = fmean([r.tokens for r in rollouts])
        stats.turns_mean = fmean([r.turns for r in rollouts])
        stats.tool_time_mean_s = fmean([r.tool_seconds for r in rollouts])
        stats.replaced_rollouts.update(Counter([r.replaced[0] for r in rollouts if r.replaced]))
        stats.replaced_share = sum(stats.replaced_rollouts.values()) / len(rollouts)
        stats.truncated_share = fmean([r.truncated for r in rollouts])
        stats.reward_parts_mean.update(_means(r.parts for r in rollouts))
        stats.role_rewards_mean.update(_means(map(_trained_role_rewards, groups)))
        if uniform := [_is_uniform(group) for group in groups if group.reward_mean is not None]:
            stats.uniform_group_share = fmean(uniform)
        stats.new_sequences.update(Counter([cause for r in rollouts for cause in r.causes]))
    if times := [group.generation_s for group in groups if group.policy.regenerable]:
        stats.MergeFrom(generation_times(times))
    if rewards := [r.reward for group in groups for r in group.rollouts if r.reward is not None]:
        stats.reward_mean = sum(rewards) / len(rewards)
    return stats


def _is_uniform(group: GroupRecord) -> bool:
    rollouts = group.rollouts
    return not are_mixed([r.reward for r in rollouts], [dict(r.role_rewards) for r in rollouts])


def _trained_role_rewards(group: GroupRecord) -> list[tuple[str, float]]:
    """As in the tensors, also for a rollout that has no `role_rewards`."""
    judged = [r for r in group.rollouts if r.roles]
    filled = filled_in([r.reward for r in judged], [dict(r.role_rewards) for r in judged])
    return [
        (role, own.get(role, r.reward))
        for r, own in zip(judged, filled, strict=True)
        if r.reward is not None
        for role in r.roles
    ]


def _means(pairs: Iterable[Iterable[tuple[str, float]]]) -> dict[str, float]:
    by_name = defaultdict(list)
    for named in pairs:
        for name, value in named:
            by_name[name].append(value)
    return {name: fmean(by_name[name]) for name in sorted(by_name)[:_MOST_PARTS]}


def _masked_tokens(ledger: Ledger, group: GroupRecord) -> int:
    first = first_trainable_step(ledger.run.train_step, ledger.settings(group.task_name))
    rollouts = group.rollouts if first else ()
    return sum([n for r in rollouts for step, n in r.trainable_by_step if 0 <= step < first])


def generation_times(seconds: Sequence[float]) -> BatchStats:
    ordered = sorted(seconds)
    p50, p99 = ordered[len(ordered) // 2], ordered[int(0.99 * len(ordered))]
    return BatchStats(
        group_gen_count=len(ordered),
        group_gen_mean_s=fmean(ordered),
        group_gen_p50_s=p50,
        group_gen_p99_s=p99,
        group_gen_p99_p50_ratio=p99 / p50 if p50 else None,
    )


def log_line(stats: BatchStats) -> str:
    """Every figure that is set, as `name=value`, with each task's own if there are several."""
    present = {field.name for field, _ in stats.ListFields()}
    words = [
        f"{field.name}={round(getattr(stats, field.name), 3)}"
        for field in BatchStats.DESCRIPTOR.fields
        if not field.message_type and (field.name in present or not field.has_presence)
    ]
    for name in NAMED_FIGURES:
        words += [f"{name}/{key}={round(n, 3)}" for key, n in sorted(getattr(stats, name).items())]
    if len(stats.task_results) > 1:
        words += [f"[{name}: {log_line(own)}]" for name, own in sorted(stats.task_results.items())]
    return " ".join([f"groups={sum(stats.task_batch_sizes.values())}", *words])
