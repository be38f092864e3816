"""The `mixed_rewards` filter."""

from rolloutd.core.contexts import FilterContext
from rolloutd.core.group import UNPENALIZED


def keep(context: FilterContext) -> bool:
    """Rejects a group whose rewards are all equal before any length penalty."""
    return len({r.reward_parts.get(UNPENALIZED, r.reward) for r in context.group.rollouts}) > 1
