"""Judges a worker by what it generates, since a broken server may still answer probes.

Failed requests only raise a suspicion, as their prompts may be at fault. A trial request with a
harmless prompt settles it. So no prompt can get a healthy worker set aside.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable

from rolloutd.core.pace import is_slow
from rolloutd.inference import metrics
from rolloutd.inference.engines.base import EngineError
from rolloutd.inference.workers.speedometer import Speedometer
from rolloutd.system.aio import wait_for_event
from rolloutd.v1.worker_pb2 import Pace

log = logging.getLogger(__name__)

_SUSPECT_AFTER = 5  # Failed requests in a row.
_SLOW_FOR_S = 2.0  # A shorter lag may be the network's, or this process's own.
_CHECK_EVERY_S = 0.5
_FIRST_REST_S, _LONGEST_REST_S = 1.0, 120.0

Trial = Callable[[], Awaitable[bool]]
"""Sends the trial request, and raises an `EngineError` if it fails. False if it was not run."""


class Health:
    """One worker's verdict. Only a failed trial or a lasting lag sets `fault`."""

    def __init__(
        self, name: str, slow_factor: float | None, trial: Trial, on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called when the worker is set aside, and when it comes back."""
        self.fault = ""  # Why the worker is set aside. Empty while it is not.
        self.failing_since = math.inf
        self.last_tokens_at = 0.0
        self.typical_pace = Pace()  # Of the run's workers that serve.
        self.speedometer = Speedometer()
        self._name = name
        self._slow_factor = slow_factor
        self._trial = trial
        self._on_change = on_change
        self._failures = 0
        self._kept_pace_at = 0.0
        self._was_slow = False
        self._rest_s, self._retry_at = 0.0, 0.0
        self._verdict: asyncio.Event | None = None  # Not None while a trial is wanted.
        self._wake = asyncio.Event()
        metrics.SET_ASIDE.labels(name).set_function(lambda: bool(self.fault))

    def note_tokens(self) -> None:
        self.last_tokens_at, self._failures = time.monotonic(), 0
        self._give_verdict()

    def note_failure(self) -> None:
        self._failures += 1
        if self._failures >= _SUSPECT_AFTER:
            self._ask_for_trial()

    def try_soon(self) -> None:
        """New weights or a restart may have cured a failing worker, though not a slow one."""
        if not self._was_slow:
            self._retry_at = 0

    async def examine(self) -> None:
        """Returns when the worker has given tokens to any request, or has been set aside."""
        if not self.fault:
            await self._ask_for_trial().wait()

    async def run(self) -> None:
        while True:
            self._check_pace()
            is_needed = self._was_slow and not self.typical_pace.tokens_per_s  # No other is left.
            if self._verdict or is_needed or (self.fault and time.monotonic() >= self._retry_at):
                await self._hold_trial()
            await wait_for_event(self._wake, _CHECK_EVERY_S)

    def _ask_for_trial(self) -> asyncio.Event:
        self._verdict = self._verdict or asyncio.Event()
        self._wake.set()
        return self._verdict

    def _check_pace(self) -> None:
        pace, now = self.speedometer.at_most, time.monotonic()
        if self.fault or not self._lags(pace):
            self._kept_pace_at = now
        elif now - self._kept_pace_at > _SLOW_FOR_S:
            self._set_aside_as_slow(pace)

    def _lags(self, pace: Pace) -> bool:
        return bool(self._slow_factor and is_slow(pace, self.typical_pace, self._slow_factor))

    async def _hold_trial(self) -> None:
        began = time.monotonic()
        if self.fault:
            self.speedometer.forget()
        try:
            if await self._trial():
                self._pass_trial()
        except EngineError as error:
            if self.last_tokens_at < began or self.fault:  # Otherwise it waited behind others.
                self._was_slow, self.failing_since = False, min(self.failing_since, began)
                self._set_aside(f"it fails even a trial request: {error}")
        finally:
            self._failures, self._kept_pace_at = 0, time.monotonic()
            self._give_verdict()

    def _give_verdict(self) -> None:
        if self._verdict:
            self._verdict.set()
        self._verdict = None

    def _pass_trial(self) -> None:
        self.failing_since = math.inf
        alone = Pace(tokens_per_s=self.speedometer.measured.tokens_per_s)
        if self._was_slow and self._lags(alone):
            self._set_aside_as_slow(alone)
        elif self.fault:
            log.info("worker %s passed a trial request, and serves again", self._name)
            self.fault, self._was_slow = "", False
            self.speedometer.forget()
            self._on_change()

    def _set_aside_as_slow(self, pace: Pace) -> None:
        self._was_slow = True
        self._set_aside(
            f"it is slow: a request gets {pace.tokens_per_s:.3g} tokens/s, against "
            f"{self.typical_pace.tokens_per_s:.0f} on a typical worker"
        )

    def _set_aside(self, reason: str) -> None:
        """Each relapse doubles its rest, until it has served for as long as the longest rest."""
        now = time.monotonic()
        relapsed = self._rest_s and (self.fault or now - self._retry_at < _LONGEST_REST_S)
        self._rest_s = min(2 * self._rest_s, _LONGEST_REST_S) if relapsed else _FIRST_REST_S
        was_serving = not self.fault
        self.fault, self._retry_at = f"set aside, as {reason}", now + self._rest_s
        if was_serving:
            log.warning("worker %s is %s", self._name, self.fault)
            self._on_change()
