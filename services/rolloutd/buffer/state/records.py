"""What the buffer knows about a run, apart from tokens. Redis holds these records as JSON.

They are a stored format: a new field needs a default, and any other change needs a migration.
"""

import secrets
from typing import Self

from msgspec import Struct, field
from msgspec.structs import replace

from rolloutd.buffer.state.branches import Branch
from rolloutd.buffer.state.lanes import POLICIES, Origin, Policy
from rolloutd.buffer.state.status import REJECTED, Status
from rolloutd.core.payloads import piece_names

FORMAT_VERSION = 3

MEMORY_PARTS = ("kv_cache", "weights")


class Prompt(Struct, frozen=True):
    """What a group is made from. It is not stored as such."""

    payload: bytes  # A rolloutd.v1.Group without ids, status or rollouts.
    session_ids: list[int]
    tokens: int = 0
    error: str = ""  # If set, the row could not be used, and its group has failed from the start.
    row: int = 0
    epoch: int = 0
    after: "Cursor | None" = None  # If it was drawn: its task's cursor once it is taken.


class RolloutRecord(Struct, frozen=True, omit_defaults=True, gc=False):
    rollout_id: int
    session_id: int
    status: Status = Status.INIT
    payload: str | None = None  # The name of the first piece of its bytes. See `core/payloads.py`.
    pieces: int = 0  # How many pieces follow the first.
    size: int = 0  # The bytes in all its pieces.
    delta_size: int = 0  # How many bytes at the end of `size` are deltas.
    tokens: int = 0  # In the responses of all its sequences.
    lengths: tuple[int, ...] = ()  # If it has `sequences`: each one's prompt and response together.
    oldest_step: int | None = None  # The model steps of its sampled tokens.
    newest_step: int | None = None
    trainable: tuple[tuple[int, int], ...] = ()  # Read it through `trainable_by_step`.
    all_trainable: bool = False  # All tokens have mask 1 and one step. It spares two tuples.
    finished: bool = False  # Generation has ended, though it may still lack a reward.
    reward: float | None = None
    turns: int = 1  # `turns`, `tool_seconds` and `causes` are valid once it has finished.
    tool_seconds: float = 0  # msgspec omits a default only if it is the same object, as 0 is.
    causes: tuple[str, ...] = ()  # The name of each cause among its sequences.
    truncated: bool = False  # It finished by running into a limit.
    parts: tuple[tuple[str, float], ...] = ()  # Of its reward. See `rules/summary.py`.
    replaced: tuple[str, ...] = ()  # What raised in each earlier attempt.
    unpenalized: float | None = None  # The reward before a length penalty, if it has one.
    role_rewards: tuple[tuple[str, float], ...] = ()
    roles: tuple[str, ...] = ()  # Those of its sequences.

    @property
    def score(self) -> float | None:
        """What decides whether the rollout passed. None if it has no reward."""
        return self.reward if self.reward is None or self.unpenalized is None else self.unpenalized

    @property
    def trainable_by_step(self) -> tuple[tuple[int, int], ...]:
        """Model steps, each with its tokens of mask 1."""
        return ((self.oldest_step or 0, self.tokens),) if self.all_trainable else self.trainable

    @property
    def payloads(self) -> list[str]:
        """The names of its pieces, in order."""
        return piece_names(self.payload, self.pieces)

    def stored_as(self, name: str, pieces: list[bytes]) -> "RolloutRecord":
        """The record of a whole rollout in these pieces."""
        size = sum(map(len, pieces))
        return replace(self, payload=name, pieces=len(pieces) - 1, size=size, delta_size=0)

    def emptied(self, status: Status) -> "RolloutRecord":
        return RolloutRecord(self.rollout_id, self.session_id, status)


class Lease(Struct, frozen=True):
    token: str
    service_id: str
    model_step: int  # When it was granted. No token that is sampled under it is older.
    since: float  # On the run's clock.
    open_rollouts: int = 0  # When it was granted.
    report: int = 0  # The number of the last report that was applied.
    abandoned_tokens: int = 0  # As in that report.
    replaced: int = 0  # How many tries that report had.


class GroupRecord(Struct, frozen=True, omit_defaults=True, gc=False):
    group_id: int
    task_name: str
    status: Status
    prompt: str  # The name of its stored prompt.
    created_at: float  # Unix time.
    rollouts: tuple[RolloutRecord, ...]
    key: str = ""  # Where its pieces lie. No other group ever has the same. See `store/keys.py`.
    prompt_tokens: int = 0
    prompt_size: int = 0  # In bytes.
    attempts: int = 0
    generation_s: float = 0.0  # Summed over its finished leases.
    lease: Lease | None = None
    error: str = ""
    origin: Origin = Origin.DATASET
    train_step: int | None = None  # The batch that delivered it.
    row: int = 0
    epoch: int = 0
    export_number: int = 0  # Above 0 while it is rejected, and waits to be written to `export.dir`.
    start_rank: float = 0.0  # Of the groups that have not started, the lowest goes first.
    max_tokens: int = 0  # Its task's when it began, so that all its rollouts have one limit.

    @property
    def policy(self) -> Policy:
        return POLICIES[self.origin]

    @property
    def tokens(self) -> int:
        return sum([rollout.tokens for rollout in self.rollouts])

    @property
    def size(self) -> int:
        """Its bytes in Redis, without this record."""
        return self.prompt_size + sum([rollout.size for rollout in self.rollouts])

    @property
    def reward_mean(self) -> float | None:
        """The mean over the rollouts that have a reward."""
        rewards = [rollout.reward for rollout in self.rollouts if rollout.reward is not None]
        return sum(rewards) / len(rewards) if rewards else None

    @property
    def oldest_step(self) -> int | None:
        steps = [r.oldest_step for r in self.rollouts if r.oldest_step is not None]
        return min(steps) if steps else None

    @property
    def given_up_as(self) -> str:
        """Why no batch will deliver this prompt of a dataset, or nothing if one may."""
        if self.status not in REJECTED or not self.policy.drawn:
            return ""
        return self.status.value if self.prompt_tokens else "unreadable"

    @property
    def payloads(self) -> list[str]:
        """The names of all its pieces, in order."""
        names = [self.prompt]
        for rollout in self.rollouts:
            if rollout.pieces:
                names += rollout.payloads
            elif rollout.payload:
                names.append(rollout.payload)
        return names


class DrawnRows(Struct, frozen=True):
    task_name: str
    files: int  # The task's `history_after`, which changes with its files.
    epoch: int
    rows: bytes  # Little-endian int32.


class BatchRecord(Struct, frozen=True):
    train_step: int
    model_step: int
    batch_size: int  # As asked for.
    group_ids: tuple[int, ...]
    trainable_from: dict[str, int]  # By task: tokens from earlier model steps get mask 0.
    stats: bytes  # A rolloutd.v1.BatchStats.
    taken_at: float  # Unix time.
    prompts_digest: str = ""  # Set if the call gave its own prompts.
    exported: bool = False
    drawn: dict[str, int] | None = None  # By task: how many of its groups came from a dataset.
    rows: tuple[DrawnRows, ...] = ()  # See `rules/redraws.py`.


class Receipt(Struct, frozen=True):
    """The reply to a put, kept for its retries."""

    first_group_id: int
    statuses: tuple[Status, ...]

    @property
    def group_ids(self) -> range:
        return range(self.first_group_id, self.first_group_id + len(self.statuses))


class EvalRecord(Struct, frozen=True):
    task_name: str
    model_step: int
    finished_at: float  # Unix time.
    result: bytes  # A rolloutd.v1.PastEvaluation.


class Override(Struct, frozen=True):
    """A setting that was changed on the live run. It holds until the file's own value changes."""

    task_name: str  # Empty for the run.
    key: str
    value: int | float | str | None
    in_file: int | float | str | None


class Cursor(Struct, frozen=True):
    epoch: int = 0
    position: int = 0  # In this epoch's order of rows.
    skipped: int = 0
    added_visited: int = 0  # How many of the added rows have had their first visit.
    added_shuffled: int = 0  # How many of the added rows are in this epoch's order.


class Tally(Struct):
    """What happened in one task since the last batch."""

    produced_samples: int = 0
    produced_tokens: int = 0
    failed_samples: int = 0
    filtered_samples: int = 0
    raw_rewards_sum: float = 0.0
    raw_rewards_count: int = 0
    discarded_tokens: int = 0
    kept_groups: int = 0
    failed_groups: int = 0
    filtered_groups: int = 0

    def add_sample(self, reward: float | None) -> None:
        self.produced_samples += 1
        if reward is not None:
            self.raw_rewards_sum += reward
            self.raw_rewards_count += 1


class TaskRecord(Struct):
    cursor: Cursor = Cursor()
    tally: Tally = field(default_factory=Tally)
    carry: float = 0.0  # The fraction of a group that earlier batches owe this task.
    tail_batch: bool = False
    # Fading counts of what the filter kept and saw. They start as if it had kept a few.
    filter_kept: float = 4.0
    filter_seen: float = 4.0
    rejected_streak: int = 0
    suspended: bool = False
    draw_error: str = ""  # Why it is suspended, if that is not for its rejected groups.
    last_error: str = ""
    fingerprint: dict[str, str] = field(default_factory=dict)  # What its groups were made with.
    # By cause: undelivered prompts whose groups are no longer held. See `undelivered.py`.
    forgotten: dict[str, int] = field(default_factory=dict)
    drawn: int = 0  # Prompts, over all epochs.
    delivered: int = 0  # Groups, in the batches up to the run's `train_step`.
    history_after: int = 0  # Groups up to this id came from earlier files, and enter no history.


class Weights(Struct, frozen=True):
    model_step: int
    version: str
    path: str  # Empty when the trainer loaded the engines itself.
    relabel_instances: tuple[str, ...] = ()  # With no path: the workers that hold these weights.
    request_id: str = ""  # Of the update that brought them.
    digest: str = ""  # Of their tensors, once a worker has loaded them. See `core/samples.py`.
    # What an update of only some tensors may be loaded over. See `WeightsOrder` in worker.proto.
    base_version: str = ""
    base_names: str = ""

    @classmethod
    def new(
        cls, run: str, model_step: int, path: str, relabel_instances: tuple[str, ...] = ()
    ) -> Self:
        """The version names the run, so that an engine's label says who is using it."""
        version = f"{model_step}.{run}-{secrets.token_hex(4)}"
        return cls(model_step, version, path, relabel_instances)


class RunRecord(Struct):
    weights: Weights
    format_version: int = FORMAT_VERSION
    model: str = ""  # The config's model when a buffer last took the run.
    train_step: int = 0  # The last batch taken.
    batch_size: int | None = None  # As last asked for.
    requested: bool = False  # A call has asked for the next batch.
    requested_at: float | None = None  # On the run's clock, as is `taken_at`.
    taken_at: float | None = None  # When the last batch since a start or resume was taken.
    prompts_digest: str = ""  # Set if the next batch is of a call's own prompts.
    evaluated: str = ""  # The task, settings and weights of the last evaluation.
    evaluated_before: dict[str, str] = field(default_factory=dict)  # `evaluated`, by eval task.
    overrides: tuple[Override, ...] = ()
    reloaded_as: str = ""  # If it was ever reloaded: a digest of the leader's files.
    paused: bool = False
    released: tuple[str, ...] = ()  # The parts of the workers' memory that the trainer has.
    paused_instances: tuple[str, ...] = ()  # The workers that were up when the pause began.
    resumed_by: str = ""  # The id of the last request to resume.
    wall_offset_s: float = 0.0  # Unix time less the run's clock. See `buffer/loop/clock.py`.
    last_group_id: int = 0
    last_rollout_id: int = 0
    last_export_number: int = 0
    branches: tuple[Branch, ...] = ()  # Those that lead to `train_step`, oldest first.
    tasks: dict[str, TaskRecord] = field(default_factory=dict)

    @property
    def next_step(self) -> int:
        return self.train_step + 1

    def unix_time(self, moment: float) -> float:
        """Converts a moment on the run's clock, for users to see."""
        return moment + self.wall_offset_s
