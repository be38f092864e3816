"""How much is generated, and how stale it may get."""

import contextlib
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    WrapValidator,
    model_validator,
)

from rolloutd.config.section import Seconds, Section
from rolloutd.config.strategy import STRATEGIES

_SYNC_DEFAULTS = {
    "over_sample_threshold": 0.0,
    "enable_partial_rollout": False,
    "max_staleness": 0,
    "replay_policy": "fifo",
}


def _one_complaint(value: Any, validate: Callable[[Any], Any]) -> Any:
    """Gives one error, where pydantic would give one for each member of the union."""
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("must be auto, or a number that is at least 0") from None


OverSample = Annotated[
    Annotated[float, Field(ge=0)] | Literal["auto"], WrapValidator(_one_complaint)
]


def _implied(settings: dict[str, Any], strategy: Any) -> dict[str, Any]:
    """The settings that mean something only under `expire` select it."""
    restarts = strategy != "sync" and _is_off(settings.get("enable_partial_rollout", True))
    tunes_expiry = settings.keys() & {"tail_batch_trigger_size", "max_attempts"}
    return {"on_stale": "expire"} if restarts or tunes_expiry else {}


def _is_off(value: Any) -> bool:
    """A value from the environment is still text here."""
    with contextlib.suppress(ValidationError):
        return not TypeAdapter(bool).validate_python(value)
    return False


class TaskProduction(Section):
    """The settings that a task may override."""

    on_stale: Literal["wait", "mask", "expire"] = "wait"
    """What becomes of [a late group](strategies.md#groups-that-run-late)."""
    over_sample_threshold: OverSample = 0.2
    """Extra groups to start, as a fraction of the batch. `auto` takes it from the staleness
    bound."""
    enable_partial_rollout: bool = True
    """An [interrupted](strategies.md#interruption) rollout continues, and does not start again."""
    max_staleness: NonNegativeInt | None = 1
    """The bound on a group's [staleness](strategies.md#staleness). `null` means none."""
    max_token_staleness: NonNegativeInt | None = None
    """Staler tokens get mask 0."""
    tail_batch_trigger_size: int = Field(0, ge=-1)
    """See [expiry](strategies.md#expiry). Setting it selects `on_stale: expire`."""
    max_attempts: PositiveInt = 3
    """After a group has expired or restarted this often, the next batch waits for it. Setting it
    selects `on_stale: expire`."""
    max_buffered_batches: PositiveInt = 4
    """The cap on running and completed groups, in batches."""
    max_rejected_streak: PositiveInt | None = None
    """So many filtered or failed groups in a row [suspend](strategies.md#filters) the task. Unset
    means four times its groups in a batch, and at least 100."""
    replay_policy: Literal["fifo", "staleness"] = "staleness"
    """Which finished groups are delivered first: those drawn first, or the stalest."""
    stall_timeout_s: Seconds = 600
    """A call with no progress for its tasks' longest timeout raises `Stalled`. A tool, program or
    judge within its own limit is progress, as is a starting or loading worker while none serves."""
    lease_s: Seconds = 15
    """How long a service may be silent before another takes its work. An inference service gets the
    longest among its groups' tasks."""


class Production(TaskProduction):
    """The run's settings, or a task's with its overrides applied."""

    strategy: Literal["sync", "async", "continuous"] = "sync"
    """When generation runs."""
    keep_cache: bool = False
    """Under `continuous`, rollouts [keep their KV cache](weights.md#keeping-the-cache) through an
    update."""
    sync_weights_interval: PositiveInt = 1
    """Training steps between two weight updates."""
    retain_batches: PositiveInt = 4
    """How many of the newest batches a trainer can ask for again."""
    history_steps: int = Field(1_000, gt=0, le=10_000)
    """How many batches' statistics, and results of each eval task, are kept. `start` can draw those
    batches' prompts again."""
    weights_wait_s: Seconds = 120
    """How long `produce_batch` waits for newer weights before it raises `WeightsNeeded`. While an
    update is written, or a rank has not asked for its shard, `inference.load_timeout_s` applies."""

    delivers_rejected: ClassVar[bool] = False  # See `OnePassProduction`.

    @model_validator(mode="before")
    @classmethod
    def _with_implied_settings(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        strategy = data.get("strategy", "sync")
        return (_SYNC_DEFAULTS if strategy == "sync" else {}) | _implied(data, strategy) | data

    def for_task(self, task: TaskProduction) -> Self:
        own = task.model_dump(exclude_unset=True)
        return self.model_copy(update=_implied(own, self.strategy) | own)

    @property
    def token_bound(self) -> int | None:
        """Tokens that are staler than this get mask 0."""
        own = self.max_staleness if self.on_stale == "mask" else None
        return min((b for b in (own, self.max_token_staleness) if b is not None), default=None)

    @property
    def restarts_rollouts(self) -> bool:
        """Whether the strategy interrupts rollouts that must then start again."""
        return STRATEGIES[self.strategy].over_samples and not self.enable_partial_rollout

    @model_validator(mode="after")
    def _cache_outlives_updates(self) -> Self:
        if self.keep_cache and STRATEGIES[self.strategy].shares_gpus:
            raise ValueError("keep_cache needs strategy: continuous")
        return self

    @property
    def finds_its_level(self) -> bool:
        return self.over_sample_threshold == "auto"

    @property
    def fixed_over_sample(self) -> float:
        return 0 if self.over_sample_threshold == "auto" else self.over_sample_threshold

    def warnings(self) -> list[str]:
        """The ways in which these settings work, but throw tokens away or do nothing."""
        bounds = [b for b in (self.max_staleness, self.max_token_staleness) if b is not None]
        nothing_carries_over = 0 in bounds and self.sync_weights_interval == 1
        strategy, has_threshold = STRATEGIES[self.strategy], self.over_sample_threshold != 0
        over_samples = strategy.over_samples and has_threshold
        checks = {
            "over_sample_threshold has no effect under sync; use async": (
                has_threshold and not strategy.over_samples
            ),
            "with a staleness bound of 0, over_sample_threshold gains nothing": (
                over_samples and nothing_carries_over and not self.finds_its_level
            ),
            "with a staleness bound of 0, continuous cannot generate while the trainer trains": (
                strategy.runs_ahead and nothing_carries_over
            ),
            "without enable_partial_rollout, each weight update discards the unfinished rollouts": (
                not self.enable_partial_rollout and (strategy.runs_ahead or over_samples)
            ),
            "tail_batch_trigger_size and max_attempts have no effect unless on_stale is expire": (
                self.on_stale != "expire"
                and (self.tail_batch_trigger_size, self.max_attempts) != (0, 3)
            ),
            "max_token_staleness has no effect unless it is below max_staleness": (
                len(bounds) == 2 and bounds[1] >= bounds[0]
            ),
            "max_buffered_batches leaves no room for all of over_sample_threshold": (
                strategy.over_samples and 1 + self.fixed_over_sample > self.max_buffered_batches
            ),
        }
        return [message for message, applies in checks.items() if applies]


class OnePassProduction(Production):
    """The production of `rolloutd generate`. No config file can ask for it.

    Every row must reach the output. So failed and filtered groups go into batches too, and a prompt
    that is too long becomes a failed group instead of being skipped.
    """

    delivers_rejected: ClassVar[bool] = True
