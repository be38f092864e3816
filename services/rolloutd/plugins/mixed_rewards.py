"""The `mixed_rewards` filter."""

from rolloutd.contexts import FilterContext


def keep(context: FilterContext) -> bool:
    """Rejects a group whose rewards are all equal: its advantages would all be zero."""
    return len({rollout.reward for rollout in context.group.rollouts}) > 1
