"""Measures a worker's pace from the requests that it serves."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

from rolloutd.v1.worker_pb2 import Pace

_SAMPLES = 64
_PREFILL_SPEEDUP = 32  # Reading a token is at least this much faster than writing one.


@dataclass(eq=False)
class _Wait:
    """A request's wait for its next chunk."""

    since: float
    most_tokens: int  # The most that the next chunk can bring.
    prefill: float  # The work on its input, in decoded tokens. Only the first wait has any.

    def tokens_per_s(self, tokens: int, now: float) -> float:
        return (tokens + self.prefill) / max(now - self.since, 1e-6)


class Speedometer:
    def __init__(self) -> None:
        self._waits: set[_Wait] = set()
        self._rates: deque[float] = deque(maxlen=_SAMPLES)
        self._loads: deque[int] = deque(maxlen=_SAMPLES)

    @contextmanager
    def watching(self, input_tokens: int, chunk_tokens: int) -> Iterator[Callable[[int], None]]:
        """Gives the function that takes the size of each chunk of one request."""
        wait = _Wait(time.monotonic(), chunk_tokens, input_tokens / _PREFILL_SPEEDUP)

        def count(tokens: int) -> None:
            now = time.monotonic()
            self._rates.append(wait.tokens_per_s(tokens, now))
            self._loads.append(len(self._waits))
            wait.since, wait.prefill = now, 0

        self._waits.add(wait)
        try:
            yield count
        finally:
            self._waits.remove(wait)

    def forget(self) -> None:
        self._rates.clear()
        self._loads.clear()

    @property
    def measured(self) -> Pace:
        """The pace of the latest chunks. Empty if there are none."""
        if not self._rates:
            return Pace()
        return Pace(
            tokens_per_s=statistics.median(self._rates), requests=statistics.median(self._loads)
        )

    @property
    def current(self) -> Pace:
        """What other workers are compared with. If all stall at once, it falls for all."""
        return self.at_most if self._waits and self._rates else self.measured

    @property
    def at_most(self) -> Pace:
        """A chunk that is overdue bounds the pace before it comes. Empty if the worker is idle."""
        if not self._waits:
            return Pace()
        now, measured = time.monotonic(), self.measured
        some = islice(self._waits, _SAMPLES)  # A set is in no order of age.
        bound = statistics.median([wait.tokens_per_s(wait.most_tokens, now) for wait in some])
        if 0 < measured.tokens_per_s < bound:
            return measured
        return Pace(tokens_per_s=bound, requests=len(self._waits))
