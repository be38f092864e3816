"""Spares the work on what a request repeats: a client sends its whole conversation each time."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from rolloutd.chat.turn_gaps import shared_length

T = TypeVar("T")

_CONVERSATIONS = 4  # An agent and its sub-agents may take turns.


class PrefixCache(Generic[T]):
    """Maps a list, and keeps the results for the next list that begins with the same items."""

    def __init__(self) -> None:
        self._recent = deque[tuple[Sequence[Any], list[T]]](maxlen=_CONVERSATIONS)

    def map(self, function: Callable[[int, Any], T], items: Sequence[Any]) -> list[T]:
        """`function` gets each new item's place and the item. Do not change what is returned."""
        lengths = [shared_length(earlier, items) for earlier, _ in self._recent]
        shared = max(lengths, default=0)
        known = self._recent[nearest := lengths.index(shared)][1] if shared else []
        results = known[:shared] + [function(n, items[n]) for n in range(shared, len(items))]
        if 2 * shared > len(known):  # The same conversation has grown.
            del self._recent[nearest]
        self._recent.append((items, results))
        return results
