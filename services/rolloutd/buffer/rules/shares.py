"""How tasks divide a batch."""

import math
from collections.abc import Mapping
from functools import lru_cache
from itertools import accumulate


def apportion(
    size: int, weights: Mapping[str, float], carry: Mapping[str, float]
) -> tuple[dict[str, int], dict[str, float]]:
    """Splits `size` by largest remainder. Returns the shares, and the carry for the next batch.

    The carry is what rounding took from or gave to a task. It lets a task whose share is under
    one group get its share over time. A task of weight 0 gets no share, and no carry.
    """
    total, idle = sum(weights.values()), dict.fromkeys(weights, 0)
    quotas = {n: size * weight / total + carry.get(n, 0) for n, weight in weights.items() if weight}
    shares = {name: max(0, math.floor(quota)) for name, quota in quotas.items()}

    def remainder(name: str) -> float:
        return round(quotas[name] - shares[name], 9)  # Ties go to the first task, not to noise.

    while sum(shares.values()) < size:
        shares[max(shares, key=remainder)] += 1
    while sum(shares.values()) > size:
        shares[min((name for name in shares if shares[name]), key=remainder)] -= 1
    return idle | shares, idle | {name: quotas[name] - shares[name] for name in shares}


def limit_to_supply(
    shares: Mapping[str, int], weights: Mapping[str, float], supply: Mapping[str, int]
) -> dict[str, int]:
    """Passes on what a task cannot fill. `supply` lists only the tasks that have a bound."""
    limited = dict(shares)
    while over := [name for name in supply if limited[name] > supply[name]]:
        spare = sum(limited[name] - supply[name] for name in over)
        limited |= {name: supply[name] for name in over}
        takers = {n: w for n, w in weights.items() if w and limited[n] < supply.get(n, math.inf)}
        if takers:
            for name, more in apportion(spare, takers, {})[0].items():
                limited[name] += more
    return limited


@lru_cache(maxsize=8)
def coming_places(
    size: int, tasks: tuple[tuple[str, float, float], ...], exhausted: frozenset[str], batches: int
) -> dict[str, tuple[int, ...]]:
    """By task: its places in the first of these batches, in the first two, and so on.

    `tasks` has each task's name, weight and carry.
    """
    weights, carry = {n: weight for n, weight, _ in tasks}, {n: carry for n, _, carry in tasks}
    coming = []
    for _ in range(batches):
        shares, carry = apportion(size, weights, carry)
        coming.append(limit_to_supply(shares, weights, dict.fromkeys(exhausted, 0)))
    return {name: tuple(accumulate(shares[name] for shares in coming)) for name in weights}
