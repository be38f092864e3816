"""Splits rollouts into micro-batches under a budget of tokens."""

from collections.abc import Sequence

from rolloutd.errors import InvalidRequest


def split(
    lengths: Sequence[int], max_tokens: int, *, packed: bool, at_least: int = 0
) -> list[list[int]]:
    """Gives indices into `lengths`. Some parts are empty if there are too few for `at_least`."""
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    if len(lengths) and (longest := lengths[longest_first[0]]) > max_tokens:
        raise InvalidRequest(
            f"a rollout has {longest} tokens with its prompt, over max_tokens {max_tokens}"
        )
    parts: list[list[int]] = []
    rooms: list[int] = []
    for index in longest_first:
        # Padded, every row is as wide as the part's first, so only the newest part is worth trying.
        for part in range(len(parts)) if packed else range(len(parts))[-1:]:
            if (cost := lengths[index if packed else parts[part][0]]) <= rooms[part]:
                parts[part].append(index)
                rooms[part] -= cost
                break
        else:
            parts.append([index])
            rooms.append(max_tokens - lengths[index])
    while len(parts) < at_least:
        fullest = max(parts, key=len, default=[])
        half = (len(fullest) + 1) // 2
        parts.append(fullest[half:])
        del fullest[half:]
    return parts
