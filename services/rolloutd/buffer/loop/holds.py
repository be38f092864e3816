"""The readers for whom pieces must stay, though their records may go meanwhile."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Holds:
    def __init__(self, on_release: Callable[[], None]) -> None:
        self._on_release = on_release
        self._spans: dict[object, tuple[float, float]] = {}  # When each began, and runs out.

    @contextmanager
    def hold(self, limit_s: float = math.inf) -> Iterator[None]:
        """The pieces that records name in the block stay until its end, or for `limit_s`."""
        now = time.monotonic()
        self._spans[own := object()] = now, now + limit_s
        try:
            yield
        finally:
            del self._spans[own]
            self._on_release()

    @property
    def since(self) -> float:
        """On the monotonic clock. No reader needs what was given up before it."""
        now = time.monotonic()
        return min([began for began, end in self._spans.values() if now < end], default=now)
