"""Renders and tokenizes a busy task's prompts in a second process, as the leader has one core.

The process only saves time. It has a copy of the task's `PromptMaker`, and leaves out each row that
raises or warns, which the leader then makes itself. It ends with its socket.
"""

import logging
import pickle
import select
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rolloutd.buffer.datasets.files.base import Columns
from rolloutd.buffer.datasets.maker import PromptMaker
from rolloutd.buffer.state.records import Prompt
from rolloutd.errors import brief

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
        self._socket: socket.socket | None = None
        self._is_ready = self._has_failed = False
        self._stack = ExitStack()
        self.close = weakref.finalize(self, self._stack.close)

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
        if self._has_failed or not (self._socket or self._spent_s >= _BUSY_S):
            return {}
        rows = list(wanted) if self._is_ready else []
        try:
            if self._socket is None:
                self._socket = self._start()
            if self._is_ready:
                self._socket.sendall(pickle.dumps(rows))
            elif not _is_readable(self._socket):
                return {}
            made: dict[Place, Prompt] = pickle.load(self._replies)
        except Exception as error:  # noqa: BLE001 - pickling a model's own code may raise anything
            name = self._maker.task.name
            log.warning("the leader alone makes the prompts of task %s: %s", name, brief(error))
            self._has_failed = True
            self.close()
            return {}
        self._is_ready = True
        return made

    def _start(self) -> socket.socket:
        own, theirs = socket.socketpair()
        self._stack.enter_context(own).settimeout(_TIMEOUT_S)
        self._replies = self._stack.enter_context(own.makefile("rb"))
        with theirs, tempfile.TemporaryFile() as copy:
            pickle.dump(self._maker, copy)
            copy.seek(0)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=copy,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches only the buffer, which stops in order.
            )
        self._stack.callback(self._stack.enter_context(process).kill)
        return own


def _is_readable(own: socket.socket) -> bool:
    (poller := select.poll()).register(own, select.POLLIN)
    return bool(poller.poll(0))


def _make_all(maker: PromptMaker, wanted: Wanted) -> dict[Place, Prompt]:
    made = {}
    for (number, epoch), columns, folder in wanted:
        remarks = len(maker.remarks)
        with suppress(Exception):  # The leader meets the same error, and reports it.
            prompt = maker.prompt(maker.read(columns, folder), number, epoch, [])
            if len(maker.remarks) == remarks:
                made[number, epoch] = prompt
    return made


def _serve(link: socket.socket) -> None:
    logging.disable()
    maker = pickle.load(sys.stdin.buffer)
    wanted: Wanted = []
    with link.makefile("rb") as requests, suppress(EOFError, ConnectionError):
        while True:  # The first reply is empty, and says that the process is ready.
            link.sendall(pickle.dumps(_make_all(maker, wanted)))
            wanted = pickle.load(requests)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
