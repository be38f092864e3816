"""What the client's calls return. `proto/rolloutd/v1/buffer.proto` defines each field."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cache
from operator import attrgetter
from typing import Any

from google.protobuf.message import Message

from rolloutd.core.group import STATUSES, Group
from rolloutd.v1 import buffer_pb2 as pb
from rolloutd.v1.rollout_pb2 import Status

NAMED_FIGURES = ("new_sequences", "replaced_rollouts", "reward_parts_mean")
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


@dataclass(frozen=True, kw_only=True)
class PromptHistory:
    """How one row has fared in its delivered, filtered and failed groups.

    In each mean, a group weighs half as much as the one after it. A mean of nothing is None.

    Attributes:
        text: The start of its last user message.
        label: The start of its label, as JSON unless it is text. Empty if it has none.
        failed_groups: These count in none of the means.
        pass_rate: The share of rollouts that reached the task's `pass_reward`.
        recent_pass_rates: Those of its newest 8 judged groups, oldest first.
        last_step: The batch that was being made when the row was last delivered or rejected.
    """

    row: int
    text: str
    rollouts: int
    failed_groups: int
    pass_rate: float | None
    reward_mean: float | None
    response_tokens_mean: float | None
    recent_pass_rates: list[float]
    last_step: int | None
    retired: bool
    label: str = ""


@dataclass(frozen=True, kw_only=True)
class PromptPage:
    """One page of a task's rows, and how many rows the task has."""

    total: int
    prompts: list[PromptHistory]


@dataclass(frozen=True, kw_only=True)
class AddedPrompts:
    """The numbers of the rows that were added, and whether an earlier call had added them."""

    rows: list[int]
    replayed: bool


@dataclass(frozen=True, kw_only=True)
class WeightsResult:
    """Which workers serve new weights.

    Attributes:
        weights_version: `<model_step>.<id>`, as the engines report it.
        confirmed_workers: Their names. Empty only if the call had no need to wait for one.
        failed_workers: The reason for each worker that did not confirm.
        check_ids: The fixed sequence that workers score after a load. Empty if none has yet.
        check_logprobs: A confirmed worker's logprobs, for each of those ids but the first.
        check_gap: With `model`: the mean absolute difference from the model's own logprobs, on the
            confirmed worker where it is largest. None if nothing was compared.
        bytes_sent: With `delta`: the bytes written, which each node then fetches. Otherwise None.
    """

    weights_version: str
    confirmed_workers: list[str]
    failed_workers: dict[str, str]
    check_ids: list[int] = field(default_factory=list, repr=False)
    check_logprobs: list[float] = field(default_factory=list, repr=False)
    check_gap: float | None = None
    bytes_sent: int | None = None


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A saved snapshot of the run.

    Attributes:
        path: Its folder on the buffer's machine.
        train_step: The last batch trained on. After a resume, ask for the next one.
        weights_path: The folder of the weights of `model_step`, or "" if they came from none.
        groups: How many it holds.
        created_at: Unix time.
        weights_version: The run's when it was saved.
    """

    name: str
    path: str
    train_step: int
    model_step: int
    weights_path: str
    groups: int
    created_at: float
    weights_version: str


@dataclass(frozen=True, kw_only=True)
class PutResult:
    """What became of each group that was put, in order.

    Attributes:
        statuses: "completed", "filtered", "dropped" (too stale), or "failed" (in the filter).
        replayed: The request id had been seen before, so nothing was added.
    """

    group_ids: list[int]
    statuses: list[str]
    replayed: bool


@dataclass(frozen=True, kw_only=True)
class GroupSummary:
    """What the buffer knows of a group without reading its tokens.

    Attributes:
        staleness: In the batch that delivered it, or else in the next batch.
        reward_mean: None if no rollout has a reward.
        response_tokens: Of all its rollouts together.
        created_at: Unix time.
        train_step: The batch that delivered it, or None.
        error: Why it failed, or None.
        entry: Names one ending of the group. It and the rest are set only by the history.
        outcome: Such as "delivered", "evaluated", "filtered" or "failed".
        step: The batch that was being made. For an evaluation, its model step.
    """

    group_id: int
    task_name: str
    status: str
    staleness: int
    reward_mean: float | None
    response_tokens: int
    attempts: int
    created_at: float
    train_step: int | None
    error: str | None
    row: int = 0
    epoch: int = 0
    entry: str = ""
    branch: str = ""
    outcome: str = ""
    step: int | None = None


@dataclass(frozen=True, kw_only=True)
class FoundRollout:
    """A rollout that a search found. Other fields are as in `GroupSummary` and `Rollout`.

    Attributes:
        response: Its first 20,000 characters. `get_groups` gives all of it.
        match: The first match. With `before` and `after` it makes an excerpt.
    """

    entry: str
    branch: str
    outcome: str
    step: int
    train_step: int | None
    task_name: str
    row: int
    group_id: int
    rollout_id: int
    group_status: str
    reward: float | None
    finish_reason: str | None
    response: str = field(repr=False)
    before: str
    match: str
    after: str


@dataclass(frozen=True, kw_only=True)
class SearchResult:
    """One page of the rollouts that match, oldest first, and how many there are on all pages.

    Attributes:
        by_step: The matches, for each step that has any.
        searched_by_step: The rollouts that passed `where`, with or without the text.
        incomplete: Why rollouts that have ended were not searched, or "".
    """

    total: int
    by_step: dict[int, int]
    searched_by_step: dict[int, int] = field(repr=False)
    rollouts: list[FoundRollout]
    incomplete: str


@dataclass(frozen=True, kw_only=True)
class QueryResult:
    """One page of the groups that match, and how many there are on all pages."""

    total: int
    groups: list[GroupSummary]


@dataclass(frozen=True, kw_only=True)
class TaskStatus:
    """One task: its groups by status, its place in the dataset, and its last error or None.

    `undelivered_prompts` counts, by cause, the prompts that no batch will deliver in their epoch.
    `rows` includes added ones. `drawn_prompts` and `delivered_groups` span all epochs.
    `temperature`, `top_p`, `top_k` and `max_tokens` are those of its `sampling`.
    """

    counts: dict[str, int]
    epoch: int
    position: int
    dataset_ended: bool
    skipped_prompts: int
    suspended: bool
    last_error: str | None
    undelivered_prompts: dict[str, int] = field(default_factory=dict)
    rows: int = 0
    drawn_prompts: int = 0
    delivered_groups: int = 0
    temperature: float = 1
    top_p: float = 1
    top_k: int | None = None
    max_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class WorkerStatus:
    """One model server. Its `state` is "starting", "loading", "ready", "released" or "failed".

    `instance` is new whenever it may have restarted, `ranks` is its size in a broadcast, and `host`
    is its machine.

    Attributes:
        slots: How many requests it runs at once.
        requests: How many it has, running or queued.
        rollouts: Those that it serves, with those that wait for tools.
        held_rollouts: Those of them that wait between two turns for room in its memory.
        kv_cache_tokens: The size of its KV cache. 0 if it keeps no prefixes.
        context_tokens: The contexts of its rollouts that are not held.
        cache_hit_rate: The share of recent requests' input that it found cached.
    """

    name: str
    state: str
    weights_version: str
    error: str | None
    instance: str
    ranks: int
    host: str = ""
    slots: int = 0
    requests: int = 0
    rollouts: int = 0
    held_rollouts: int = 0
    kv_cache_tokens: int = 0
    context_tokens: int = 0
    cache_hit_rate: float | None = None


@dataclass(frozen=True, kw_only=True)
class RunStatus:
    """The run as it is now.

    Attributes:
        train_step: The last batch taken; 0 before the first.
        waiting_for: What the next batch waits for, in words.
        waiting_s: How long the trainer has waited for it. None if it has not asked.
        released: The parts of the workers' memory that are released.
        counts: Groups by status, over all tasks.
        weights_paths: The checkpoints that a worker may still read. Others can be deleted.
        lora: The config sets `inference.lora`, so an update is an adapter.
        lost_workers: Those that left in the last hour, and that no other has replaced.
        update_error: Why the last attempt to load weights was rejected, or None.
        evaluated_at: When the newest evaluation ended, in Unix time, or None.
        limited_by: What has held the run back most in this step and the last: "engines", "tools",
            "judges" or "trainer". Empty until that is known, and while the run is halted.
        history_error: Why the history cannot be written now, or None.
        history_lost_rollouts: Those that the history has given up since this buffer began to lead.
    """

    run: str
    strategy: str
    model_step: int
    train_step: int
    paused: bool
    released: list[str]
    waiting_for: str
    counts: dict[str, int]
    tasks: dict[str, TaskStatus]
    workers: list[WorkerStatus]
    weights_version: str
    weights_paths: list[str]
    waiting_s: float | None
    lora: bool = False
    lost_workers: list[str] = field(default_factory=list)
    update_error: str | None = None
    evaluated_at: float | None = None
    limited_by: str = ""
    history_error: str | None = None
    history_lost_rollouts: int = 0
    model: str = ""


LIMITING_PARTS = ("engines", "tools", "judges", "trainer")

_CLASSES: dict[type[Message], type[Any]] = {
    pb.BatchStats: BatchStats,
    pb.WeightsResult: WeightsResult,
    pb.Checkpoint: Checkpoint,
    pb.PutGroupsResponse: PutResult,
    pb.GroupSummary: GroupSummary,
    pb.FoundRollout: FoundRollout,
    pb.SearchResponse: SearchResult,
    pb.EvalMetrics: EvalMetrics,
    pb.PastEvaluation: PastEvaluation,
    pb.PromptHistory: PromptHistory,
    pb.ListPromptsResponse: PromptPage,
    pb.AddPromptsResponse: AddedPrompts,
    pb.TaskStatus: TaskStatus,
    pb.WorkerStatus: WorkerStatus,
    pb.GetStatusResponse: RunStatus,
}


def from_wire(value: Any) -> Any:
    """Turns a message, or one of its fields, into plain values and the classes above."""
    if isinstance(value, Message):
        kind: Any = type(value)
        return _CLASSES[kind](**{name: read(value) for name, read in _readers(kind).items()})
    if isinstance(value, str | int | float):
        return value
    if hasattr(value, "items"):
        return {key: from_wire(value[key]) for key in sorted(value)}
    return [from_wire(item) for item in value]


@cache
def _readers(kind: type[Message]) -> dict[str, Callable[[Message], Any]]:
    described = kind.DESCRIPTOR.fields_by_name
    return {own.name: _reader(described[own.name]) for own in fields(_CLASSES[kind])}


def _reader(described: Any) -> Callable[[Message], Any]:
    name, is_optional = described.name, described.has_presence
    is_status, is_error = described.enum_type is Status.DESCRIPTOR, name.endswith("error")

    def read(message: Message) -> Any:
        if is_optional and not message.HasField(name):
            return None
        value = from_wire(getattr(message, name))
        if is_status:
            return [STATUSES[one] for one in value] if isinstance(value, list) else STATUSES[value]
        return value or None if is_error else value

    is_plain = not (is_optional or is_status or is_error or described.message_type)
    return attrgetter(name) if is_plain and not described.is_repeated else read
