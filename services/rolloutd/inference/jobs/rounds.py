"""A group may be generated in rounds, and end after any of them: a pilot is such a round.

Nothing of this is stored. The last rollout of a round is completed in the same step as the round's
verdict, and a verdict that ends the group goes into the same report. So a group that arrives with a
round completed, or with a later one begun, has passed that round.
"""

from collections.abc import Sequence

from rolloutd.config.task import Task, UntilPassed
from rolloutd.core.rewards import count_passes
from rolloutd.inference.rollouts.builder import RolloutBuilder


def rounds_left(task: Task, builders: Sequence[RolloutBuilder], *, has_filter: bool) -> list[int]:
    """How many rollouts the group has at the end of each round that it has yet to pass."""
    whole, sizes = len(builders), list[int]()
    if isinstance(task, UntilPassed):
        sizes += range(task.round_size, whole, task.round_size)
    elif has_filter and task.pilot_size and task.pilot_size < whole:
        sizes.append(task.pilot_size)

    def is_passed(size: int) -> bool:
        is_next_begun = any(one.tokens or one.journal for one in builders[size:])
        return is_next_begun or all(one.completed for one in builders[:size])

    return [*(size for size in sizes if not is_passed(size)), whole]


def has_enough(task: UntilPassed, builders: Sequence[RolloutBuilder]) -> bool:
    judged = (one.rollout for one in builders if one.rollout.HasField("reward"))
    scores = ((one.reward, one.reward_parts) for one in judged)
    return count_passes(scores, task.pass_reward) >= task.passes
