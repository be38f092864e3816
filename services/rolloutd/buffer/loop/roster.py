"""Which workers have left the run, so that the status can name them. None of this is stored."""

from collections.abc import Sequence

_NAMED_FOR_S = 3600  # A fleet may have been made smaller on purpose.


class Roster:
    def __init__(self) -> None:
        self._present: Sequence[str] = []
        self._left_at: dict[str, float] = {}  # Oldest first.

    @property
    def lost(self) -> list[str]:
        return list(self._left_at)

    def review(self, present: Sequence[str], now: float) -> None:
        """A worker is lost until it returns, or until one with a new name joins in its place."""
        joined = len(set(present) - set(self._present) - set(self._left_at))
        left_at = self._left_at | dict.fromkeys(self._present, now)
        gone = [name for name in left_at if name not in present]
        self._left_at = {n: left_at[n] for n in gone[joined:] if now - left_at[n] < _NAMED_FOR_S}
        self._present = present
