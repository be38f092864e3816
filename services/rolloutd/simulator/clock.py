"""Simulated time."""

import math
import time


class Clock:
    """Runs `speedup` times faster than real time.

    That would also multiply the real time that a client spends between two bursts of work. So with
    `real_time_s`, the clock runs in real time while the server is idle, and for that long after
    work begins.
    """

    def __init__(self, speedup: float, real_time_s: float | None) -> None:
        self._speedup = speedup
        self._real_time_s = real_time_s
        self._simulated, self._real = 0.0, time.monotonic()  # One moment, on both scales.
        self._fast_from = self._real if real_time_s is None else math.inf

    def now(self) -> float:
        real = time.monotonic()
        fast_s = max(0, real - self._fast_from)
        return self._simulated + real - self._real + fast_s * (self._speedup - 1)

    def set_busy(self, busy: bool) -> None:
        if self._real_time_s is not None and busy == math.isinf(self._fast_from):
            self._simulated, self._real = self.now(), time.monotonic()
            self._fast_from = self._real + self._real_time_s if busy else math.inf
