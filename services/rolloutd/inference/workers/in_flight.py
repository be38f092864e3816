"""The requests in flight on one worker, and stopping them."""

import asyncio
import contextlib
import logging

from rolloutd.config.services import Inference
from rolloutd.inference.engines.base import Engine, EngineError, Request, Stuck, Take
from rolloutd.inference.interrupt import Interrupt
from rolloutd.system.aio import wait_for_event

log = logging.getLogger(__name__)

_FIRST_REPEAT_S, _LONGEST_REPEAT_S = 0.05, 1.0


class InFlight:
    """Every request ends: by itself, by an abort, or at last by closing its connection."""

    def __init__(self, engine: Engine, settings: Inference) -> None:
        self._engine = engine
        self._settings = settings
        self._open: dict[str, asyncio.Timeout] = {}
        self._stopping: set[str] = set()
        self._allowed_at = 0.0
        self._more_to_stop = asyncio.Event()
        self._idle = asyncio.Event()
        self._idle.set()

    @property
    def count(self) -> int:
        return len(self._open)

    async def run(self) -> None:
        """Repeats the abort until it works, since it can overtake a request or be ignored."""
        repeat_s = _FIRST_REPEAT_S
        while True:
            if not self._stopping:
                await self._more_to_stop.wait()
                self._more_to_stop.clear()
                repeat_s = _FIRST_REPEAT_S
                continue
            everything = len(self._stopping) == len(self._open)
            try:
                await self._engine.abort(None if everything else set(self._stopping))
            except EngineError as error:
                log.warning("worker %s: an abort failed: %s", self._engine.name, error)
            await wait_for_event(self._more_to_stop, repeat_s)
            repeat_s = min(2 * repeat_s, _LONGEST_REPEAT_S)

    async def generate(self, request: Request, take: Take, interrupt: Interrupt) -> None:
        """Aborts the request on the interrupt, or after `request_timeout_s`."""
        request_id = request.request_id
        loop = asyncio.get_running_loop()
        timer = loop.call_later(self._settings.request_timeout_s, self._stop, request_id)
        self._idle.clear()
        try:
            async with asyncio.timeout(None) as self._open[request_id]:
                with interrupt.calling(lambda: self._stop(request_id)):
                    await self._engine.generate(request, take)
            if request_id in self._stopping:
                self._allow_more_time()
        except TimeoutError:
            waited = self._settings.abort_timeout_s
            raise Stuck(f"a request was still open {waited:g} s after its abort") from None
        finally:
            timer.cancel()
            del self._open[request_id]
            self._stopping.discard(request_id)
            if not self._open:
                self._idle.set()

    async def drain(self) -> None:
        """Stops every request, and returns within `abort_timeout_s` of the last reply."""
        self.stop_all()
        await self._idle.wait()

    def stop_all(self) -> None:
        for request_id in self._open:
            self._stop(request_id)

    def _stop(self, request_id: str) -> None:
        if request_id not in self._stopping:
            self._stopping.add(request_id)
            now = asyncio.get_running_loop().time()
            self._open[request_id].reschedule(now + self._settings.abort_timeout_s)
            self._more_to_stop.set()

    def _allow_more_time(self) -> None:
        """Aborted requests are coming back. With routed experts, hundreds take a while to read."""
        now = asyncio.get_running_loop().time()
        if now - self._allowed_at > self._settings.abort_timeout_s / 10:
            self._allowed_at = now
            for deadline in (self._open[request_id] for request_id in self._stopping):
                with contextlib.suppress(RuntimeError):  # It has passed, or its request has ended.
                    deadline.reschedule(now + self._settings.abort_timeout_s)
