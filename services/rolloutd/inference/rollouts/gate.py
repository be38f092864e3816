"""Lets one group's requests through to the workers, or holds them while its agents stay alive."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from rolloutd.inference.interrupt import Interrupt, Interrupted


class Gate:
    """A rollout makes each request inside `entry`.

    It is open while weights are in force and the group is not being handed back. It opens only when
    every rollout has come out, so `version` and `model_step` never change under a request. The
    job's interrupt closes it for good.
    """

    def __init__(self, interrupt: Interrupt, on_change: Callable[[], None]) -> None:
        """`on_change` is called when a closed gate's counts change."""
        self.version, self.model_step = "", 0  # The only weights that may sample.
        self.closing = Interrupt()  # Aborts the requests that are inside.
        self.closing.set()
        self.is_returning = False  # The group is being handed back, or is parked.
        self.inside = self.waiting = 0  # Turns. At the endpoint, a rollout can have several.
        self._in_force = "", 0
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

    def follow(self, version: str, model_step: int) -> None:
        """Takes the weights that are in force. With no version, requests wait."""
        self._in_force = version, model_step
        if version != self.version:
            self._close()
        self._open_if_clear()

    def resume(self, version: str, model_step: int) -> None:
        self.is_returning = False
        self.follow(version, model_step)

    def hand_back(self) -> None:
        self.is_returning = True
        self._close()
        self._on_change()

    def close(self) -> None:
        """A rollout was interrupted. If the gate was open, it cannot go on here."""
        if not self.is_closed:
            self.hand_back()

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
                self._open_if_clear()
                self._on_change()

    def _close(self) -> None:
        if not self.is_closed:
            self._may_go.clear()
            self._closed_at = time.monotonic()
            self.closing.set()

    def _open_if_clear(self) -> None:
        is_held = self.inside or self.is_returning or self._interrupt.is_set
        if self.is_closed and self._in_force[0] and not is_held:
            self._closed_before_s += self.closed_s
            (self.version, self.model_step), self.closing = self._in_force, Interrupt()
            self._may_go.set()

    def _close_for_good(self) -> None:
        self._closed_at = time.monotonic() - self.closed_s
        self.closing.set()
        self._may_go.set()
