"""Groups and rollouts that were put, listed or searched for."""

from dataclasses import dataclass, field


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
