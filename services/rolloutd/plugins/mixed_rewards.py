"""The `mixed_rewards` filter."""

from rolloutd.core.contexts import FilterContext
from rolloutd.core.rewards import are_mixed, unpenalized


def keep(context: FilterContext) -> bool:
    """Rejects a group whose rewards are all equal, role by role, before any length penalty."""
    rollouts = unpenalized(context.group).rollouts
    return are_mixed([one.reward for one in rollouts], [one.role_rewards for one in rollouts])
