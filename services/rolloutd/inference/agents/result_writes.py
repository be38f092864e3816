"""Tells when a program's result was written, among the turns of its rollout.

The model's shell shares the program's sandbox and user, so only the order of the writes can show
that one is the model's. Linux queues each as it happens, and the queue is read before a turn is
given out. So a write is never set on the wrong side of a turn, however busy the service is.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from asyncinotify import Event, Inotify, Mask, Watch

# Linux merges an event with the one before it if the two are alike. The first two kinds of event
# come between any two that are counted.
_EVENTS = Mask.MODIFY | Mask.MOVED_FROM | Mask.CLOSE_WRITE | Mask.MOVED_TO
_MOST_EVENTS = 4096  # Between two turns. All programs share one queue, which holds 16,384.


class Writes:
    """To one result.

    Attributes:
        count: How often it has been written since the last turn.
        was_written: At any time.
        is_fresh: It has changed since the last turn, and since the last request that found the
            budget used up.
        is_flooded: Its folder has changed too often to be followed.
        is_unknown: Linux has dropped events since the last turn, through another's flood.
    """

    def __init__(self, path: Path, catch_up: Callable[[], None]) -> None:
        self.path, self.catch_up = path, catch_up
        self.count = self._events = 0
        self.was_written = self.is_fresh = self.is_flooded = self.is_unknown = False

    def note_turn(self) -> None:
        self.catch_up()
        self.count = self._events = 0
        self.is_fresh = self.is_unknown = False

    def note_no_room(self) -> None:
        self.catch_up()
        self.is_fresh = False

    def note_event(self, event: Event) -> None:
        self._events += 1
        self.is_flooded |= self._events > _MOST_EVENTS
        if str(event.name) == self.path.name:
            self.was_written = True
            self.count += bool(event.mask & (Mask.CLOSE_WRITE | Mask.MOVED_TO))
            self.is_fresh |= bool(event.mask & (Mask.MODIFY | Mask.MOVED_TO))


class Watcher:
    """A user may have only 128 inotify instances, so the programs of a service share one."""

    def __init__(self) -> None:
        self._inotify: Inotify | None = None
        self._watched: dict[Watch, Writes] = {}

    @contextlib.contextmanager
    def watching(self, result: Path) -> Iterator[Writes]:
        """Raises OSError."""
        if not self._inotify:
            self._inotify = Inotify(sync_timeout=0)
            asyncio.get_running_loop().add_reader(self._inotify.fd, self._catch_up)
        watch = self._inotify.add_watch(result.parent, _EVENTS)
        self._watched[watch] = writes = Writes(result, self._catch_up)
        try:
            yield writes
        finally:
            self._forget(watch)

    def close(self) -> None:
        if self._inotify:
            asyncio.get_running_loop().remove_reader(self._inotify.fd)
            self._inotify.close()
            self._inotify = None

    def _catch_up(self) -> None:
        """It ends, since a folder that floods is no longer watched."""
        for event in self._inotify or ():
            if Mask.Q_OVERFLOW in event.mask:
                for each in self._watched.values():
                    each.is_unknown = True
            elif event.watch and (writes := self._watched.get(event.watch)):
                writes.note_event(event)
                if writes.is_flooded:
                    self._forget(event.watch)

    def _forget(self, watch: Watch) -> None:
        if self._watched.pop(watch, None) and self._inotify:
            with contextlib.suppress(OSError):  # Linux has removed it, with its sandbox.
                self._inotify.rm_watch(watch)
