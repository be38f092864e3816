"""Tells a job to stop, without cancelling it: an aborted request still has tokens to bring back."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager


class Interrupted(Exception):
    """The rollout cannot go on here. It keeps its tokens, and is continued later."""


class Interrupt:
    def __init__(self) -> None:
        self.is_set = False
        self._watchers: set[Callable[[], object]] = set()

    def set(self) -> None:
        if not self.is_set:
            self.is_set = True
            for watcher in list(self._watchers):
                watcher()
            self._watchers.clear()

    def when_set(self, watcher: Callable[[], object]) -> None:
        self._watchers.add(watcher)

    @contextmanager
    def calling(self, watcher: Callable[[], object]) -> Iterator[None]:
        """Calls `watcher` if the interrupt is set before or during the block."""
        if self.is_set:
            watcher()
        self._watchers.add(watcher)
        try:
            yield
        finally:
            self._watchers.discard(watcher)

    @asynccontextmanager
    async def cutting_short(self, grace_s: float) -> AsyncIterator[None]:
        """Ends the block with `Interrupted`, `grace_s` after the interrupt."""
        clock = asyncio.get_running_loop().time
        try:
            async with asyncio.timeout(None) as deadline:
                with self.calling(lambda: deadline.reschedule(clock() + grace_s)):
                    yield
        except TimeoutError:
            if deadline.expired():
                raise Interrupted from None
            raise
