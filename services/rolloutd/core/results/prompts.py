"""A task's rows, and how they have fared."""

from dataclasses import dataclass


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
