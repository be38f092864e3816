"""Renders and tokenizes a busy task's prompts in a second process, as the leader has one core.

The process only saves time. It has a copy of the task's `PromptMaker`, and leaves out each row that
raises or warns, which the leader then makes itself. It ends with its socket.
"""

import logging
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from rolloutd.buffer.datasets.files.base import Columns
from rolloutd.buffer.datasets.maker import PromptMaker
from rolloutd.buffer.state.records import Prompt
from rolloutd.errors import brief
from rolloutd.system.helper import Helper, serve

log = logging.getLogger(__name__)

_BUSY_S, _WINDOW_S = 1.0, 10.0  # It starts once draws take so much CPU within so long.
_TIMEOUT_S = 60

Place = tuple[int, int]
"""A row's number, and the epoch."""

Wanted = Iterable[tuple[Place, Columns, Path | None]]


class MakerProcess:
    """Call it from one thread. After a failure it makes nothing more."""

    def __init__(self, maker: PromptMaker) -> None:
        self.made: dict[Place, Prompt] = {}  # They lack their sessions.
        self._maker = maker
        self._spent_s, self._since = 0.0, time.monotonic()
        self._helper: Helper | None = None
        self._is_ready = self._has_failed = False

    @contextmanager
    def making(self, wanted: Wanted) -> Iterator[None]:
        """Encloses a draw, for which it fills `made`. It reads `wanted` only once it is ready."""
        self.made, began = self._make(wanted), time.thread_time()
        try:
            yield
        finally:
            self.made = {}
            if (now := time.monotonic()) - self._since > _WINDOW_S:
                self._spent_s, self._since = 0.0, now
            self._spent_s += time.thread_time() - began

    def _make(self, wanted: Wanted) -> dict[Place, Prompt]:
        if self._has_failed or not (self._helper or self._spent_s >= _BUSY_S):
            return {}
        rows = list(wanted) if self._is_ready else []
        try:
            self._helper = self._helper or self._start()
            if self._is_ready:
                self._helper.send(rows)
            elif not self._helper.has_answered:
                return {}
            made: dict[Place, Prompt] = self._helper.receive()
        except Exception as error:  # noqa: BLE001 - pickling a model's own code may raise anything
            name = self._maker.task.name
            log.warning("the leader alone makes the prompts of task %s: %s", name, brief(error))
            self._has_failed = True
            if self._helper:
                self._helper.close()
            return {}
        self._is_ready = True
        return made

    def _start(self) -> Helper:
        """The copy goes through a file, so that no draw waits for the process to come up."""
        with tempfile.TemporaryFile() as copy:
            pickle.dump(self._maker, copy)
            copy.seek(0)
            helper = Helper(
                *(__name__, str(copy.fileno())),
                timeout_s=_TIMEOUT_S,
                pass_fds=[copy.fileno()],
                start_new_session=True,  # Ctrl-C reaches only the buffer, which stops in order.
            )
        helper.send([])  # The answer says that it is ready.
        return helper


@cache
def _copy() -> Any:
    with os.fdopen(int(sys.argv[1]), "rb") as file:
        return pickle.load(file)


def _make_all(wanted: Wanted) -> dict[Place, Prompt]:
    maker, made = _copy(), {}
    for (number, epoch), columns, folder in wanted:
        remarks = len(maker.remarks)
        with suppress(Exception):  # The leader meets the same error, and reports it.
            prompt = maker.prompt(maker.read(columns, folder), number, epoch, [])
            if len(maker.remarks) == remarks:
                made[number, epoch] = prompt
    return made


if __name__ == "__main__":
    logging.disable()
    serve(_make_all)
