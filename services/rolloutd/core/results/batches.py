"""The figures of a batch and of an evaluation."""

from dataclasses import dataclass, field

from rolloutd.core.group import Group

NAMED_FIGURES = ("new_sequences", "replaced_rollouts", "reward_parts_mean", "role_rewards_mean")
"""The fields of `BatchStats` that map names to numbers."""


@dataclass(frozen=True, kw_only=True)
class BatchStats:
    """Statistics of a batch, or of one task's part in it.

    Times are seconds, and a sample is a rollout. `group_gen_*` is the wall time to generate and
    judge each delivered group. `leftover_*` counts the groups held after the batch was taken. The
    other counters cover the time since the last batch. A figure that does not apply is None.
    """

    group_gen_count: int | None
    group_gen_mean_s: float | None
    group_gen_p50_s: float | None
    group_gen_p99_s: float | None
    group_gen_p99_p50_ratio: float | None
    group_gen_pause_time_s: float | None
    leftover_init: int
    leftover_running: int
    leftover_completed: int
    leftover_aborted: int
    leftover_expired: int
    produced_samples: int
    produced_tokens: int
    failed_samples: int
    filtered_samples: int
    produce_time_s: float
    raw_rewards_sum: float
    raw_rewards_count: int
    discarded_tokens: int
    masked_tokens: int = 0
    replaced_rollouts: dict[str, int] = field(default_factory=dict)
    replaced_share: float | None = None
    truncated_share: float | None = None
    uniform_group_share: float | None = None
    reward_parts_mean: dict[str, float] = field(default_factory=dict)
    role_rewards_mean: dict[str, float] = field(default_factory=dict)
    staleness_mean: float | None
    staleness_max: int | None
    reward_mean: float | None
    step_time_s: float | None
    wait_time_s: float
    sequences_mean: float | None = None
    turns_mean: float | None = None
    tool_time_mean_s: float | None = None
    new_sequences: dict[str, int] = field(default_factory=dict)
    response_tokens_mean: float | None = None
    task_batch_sizes: dict[str, int]
    task_results: dict[str, "BatchStats"] = field(repr=False)

    def as_dict(self, prefix: str = "") -> dict[str, float]:
        """Flat numbers for W&B or TensorBoard, without the figures that are None.

        With several tasks, each one's figures are there too, as `tasks/NAME/FIGURE`.
        """
        flat = {name: value for name, value in vars(self).items() if isinstance(value, int | float)}
        for name in NAMED_FIGURES:
            flat |= {f"{name}/{key}": value for key, value in getattr(self, name).items()}
        flat["groups"] = sum(self.task_batch_sizes.values())
        for name, own in self.task_results.items() if len(self.task_results) > 1 else ():
            flat |= own.as_dict(f"tasks/{name}/")
        return {prefix + name: value for name, value in flat.items()}


@dataclass(frozen=True, kw_only=True)
class EvalMetrics:
    """The reward and the pass rates are over all rows. A mean of nothing is None.

    Attributes:
        missing_rows: The rows with no result, by cause: `failed`, `too_long` or `unreadable`.
        reward_mean: A missing row counts as 0, or as the lowest reward given if that is below 0.
        accuracy: The fraction of rollouts that pass. Those of a missing row do not.
        pass_at_k: The unbiased estimate, for each power of two up to the group size, and for it.
        truncated_fraction: Of rollouts that ran out of tokens, context or turns.
    """

    groups: int
    failed_groups: int
    rollouts: int
    reward_mean: float | None
    accuracy: float | None
    pass_at_k: dict[int, float]
    response_tokens_mean: float | None
    truncated_fraction: float | None
    rows: int = 0
    missing_rows: dict[str, int] = field(default_factory=dict)
    replaced_rollouts: int = 0


@dataclass(frozen=True, kw_only=True, eq=False)
class Evaluation:
    """One pass over an eval task.

    Attributes:
        model_step: The weights that made every token.
        skipped_prompts: Prompts left out because they were too long.
        by_source: The metrics by the rows' `data_source`.
        groups: In the order of their rows, failed ones too.
    """

    task_name: str
    model_step: int
    skipped_prompts: int
    metrics: EvalMetrics
    by_source: dict[str, EvalMetrics]
    groups: list[Group] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class PastEvaluation:
    """The newest result of one eval task at one model step.

    Attributes:
        pass_reward: The reward at which a rollout passed.
        finished_at: Unix time.
        by_source: The metrics of the 100 values of `data_source` that have the most rows.
    """

    task_name: str
    model_step: int
    pass_reward: float
    finished_at: float
    skipped_prompts: int
    metrics: EvalMetrics
    by_source: dict[str, EvalMetrics]
