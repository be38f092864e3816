"""The run's status, its weights and its checkpoints."""

from dataclasses import dataclass, field

LIMITING_PARTS = ("engines", "tools", "judges", "trainer")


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
