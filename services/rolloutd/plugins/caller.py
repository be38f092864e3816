"""Calls one judge or filter until it gives a result, or has had its tries."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable

from rolloutd.plugins import host
from rolloutd.plugins.process import PluginError
from rolloutd.plugins.protocol import Call, Outcome, overran

Ask = Callable[[Call], Awaitable[Outcome]]

_PAUSES_S = (0, 0.05, 0.25)  # The pause before each try of a call.
_BUSY_PATIENCE_S = 600  # How long a call lets a busy server put it off.


class ServerError(PluginError):
    """A judge that asks a server gave no result."""


async def with_retries(ask: Ask, call: Call, *, accepts_timeout: bool) -> Outcome:
    for pause_s in _PAUSES_S:
        if pause_s:
            await asyncio.sleep(pause_s)
        outcome = await ask(call)
        was_put_off = outcome.retry_after_s is not None  # It has been repeated already.
        if not outcome.error or was_put_off or (outcome.timed_out and accepts_timeout):
            break
    return outcome


class Remote:
    """A judge that only waits for a server, and so runs in the service's own loop.

    When the server is busy, every call holds back for as long as it asks. That time counts neither
    as a try nor against the time limit.
    """

    def __init__(self, serve: host.Serve, most_calls: int) -> None:
        self._serve = serve
        self._free = asyncio.Semaphore(most_calls)
        self._resume_at = 0.0

    async def ask(self, call: Call) -> Outcome:
        async with self._free:
            give_up_at, back_off_s = time.monotonic() + _BUSY_PATIENCE_S, 0.5
            while (outcome := await self._ask_once(call)).retry_after_s is not None:
                resume_at = time.monotonic() + (outcome.retry_after_s or back_off_s)
                if resume_at > give_up_at:
                    outcome.error += f" (it would not be free within {_BUSY_PATIENCE_S} s)"
                    break
                self._resume_at = max(self._resume_at, resume_at)
                back_off_s = min(2 * back_off_s, 30)
            return outcome

    async def _ask_once(self, call: Call) -> Outcome:
        if (pause_s := self._resume_at - time.monotonic()) > 0:
            await asyncio.sleep(pause_s * random.uniform(1, 1.25))  # So that not all come at once.
        try:
            async with asyncio.timeout(call.timeout_s):
                return await host.run(self._serve, call)
        except TimeoutError:
            return overran(call.timeout_s)
