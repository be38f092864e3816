"""When a reward counts as a pass, and which rewards of a group are compared."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace

from rolloutd.core.group import UNPENALIZED, Group

ByRole = Mapping[str, float]

_ROUNDING = 1e-9


def passes(reward: float, pass_reward: float) -> bool:
    """A sum such as 0.7 + 0.2 + 0.1 falls just short of 1 in floating point, and still passes."""
    return reward >= pass_reward - _ROUNDING * max(1, abs(pass_reward))


def count_passes(scores: Iterable[tuple[float, Mapping[str, float]]], pass_reward: float) -> int:
    """Takes each reward with its parts. A penalty for length does not cost a pass."""
    return sum(passes(parts.get(UNPENALIZED, reward), pass_reward) for reward, parts in scores)


def for_roles(given: ByRole, roles: Iterable[str]) -> dict[str, float]:
    """Keeps the rewards of the roles that have a sequence. Raises ValueError if one is missing."""
    if "" in (roles := sorted(set(roles))):
        raise ValueError("a sequence has no role")
    if missing := [role for role in roles if role not in given]:
        raise ValueError(f"the role {missing[0]!r:.100} took a turn, and has no reward")
    return {role: float(given[role]) for role in roles}


def filled_in(rewards: Sequence[float | None], by_role: Sequence[ByRole]) -> list[ByRole]:
    """Takes one group's rollouts. One with only a total gets no more than any other, role by role.

    Otherwise the side that is losing a game would gain by breaking it off.
    """
    lowest: dict[str, float] = {}
    for role, reward in (pair for own in by_role for pair in own.items()):
        lowest[role] = min(reward, lowest.get(role, reward))
    return [
        own if own or total is None else {role: min(total, low) for role, low in lowest.items()}
        for total, own in zip(rewards, by_role, strict=True)
    ]


def are_mixed(rewards: Sequence[float | None], by_role: Sequence[ByRole]) -> bool:
    """Whether one group's rollouts differ in what their advantages come from."""
    if not any(by_role):
        return len(set(rewards) - {None}) > 1
    pairs = {pair for own in filled_in(rewards, by_role) for pair in own.items()}
    return len(pairs) > len(dict(pairs))


def unpenalized(group: Group) -> Group:
    """A copy, with the rewards from before any length penalty."""
    rollouts = list(map(copy, group.rollouts))
    for one in rollouts:
        parts = one.reward_parts
        one.reward = None if one.reward is None else parts.get(UNPENALIZED, one.reward)
        one.role_rewards = {
            role: parts.get(f"{UNPENALIZED}.{role}", own) for role, own in one.role_rewards.items()
        }
    return replace(group, rollouts=rollouts)
