"""Lets one group's requests through to the workers, or holds them while its agents stay alive."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from rolloutd.inference.interrupt import Interrupt, Interrupted


class Gate:
    """A rollout makes each request inside `entry`.

    The gate is opened again only after every rollout has come out, so `version` and `model_step`
    never change under a request. The job's interrupt closes it for good.
    """

    def __init__(self, interrupt: Interrupt, on_change: Callable[[], None]) -> None:
        """`on_change` is called when a closed gate's counts change."""
        self.version, self.model_step = "", 0  # The only weights that may sample.
        self.closing = Interrupt()  # Aborts the requests that are inside.
        self.inside = self.waiting = 0  # Turns. At the endpoint, a rollout can have several.
        self._interrupt = interrupt
        self._on_change = on_change
        self._may_go = asyncio.Event()
        self._closed_at = time.monotonic()
        self._closed_before_s = 0.0
        interrupt.when_set(self._close_for_good)

    @property
    def is_closed(self) -> bool:
        return self.closing.is_set

    @property
    def closed_s(self) -> float:
        """For how long it has been closed. 0 while it is open."""
        return time.monotonic() - self._closed_at if self.is_closed else 0

    def clock(self) -> float:
        """In seconds. It stands still while the gate is closed."""
        return time.monotonic() - self._closed_before_s - self.closed_s

    def open(self, version: str, model_step: int) -> None:
        if not self._interrupt.is_set:
            self._closed_before_s += self.closed_s
            self.version, self.model_step, self.closing = version, model_step, Interrupt()
            self._may_go.set()

    def close(self) -> None:
        if not self.is_closed:
            self._may_go.clear()
            self._closed_at = time.monotonic()
            self.closing.set()
            self._on_change()

    @asynccontextmanager
    async def entry(self) -> AsyncIterator[None]:
        """Waits while the gate is closed. Raises `Interrupted` if it is closed for good."""
        self.waiting += 1
        try:
            while self.is_closed:
                if self._interrupt.is_set:
                    raise Interrupted
                self._on_change()
                await self._may_go.wait()
        finally:
            self.waiting -= 1
        self.inside += 1
        try:
            yield
        finally:
            self.inside -= 1
            if self.is_closed:
                self._on_change()

    def _close_for_good(self) -> None:
        self._closed_at = time.monotonic() - self.closed_s
        self.closing.set()
        self._may_go.set()
