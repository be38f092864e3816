"""A child with one thread, which forks for each request. A service has threads, and cannot fork.

A request is one byte on the child's standard input, a socket, and the descriptors that it carries.
"""

import asyncio
import atexit
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from subprocess import DEVNULL

_RETRY_S = 0.005
_EXIT_S = 5


class Launcher:
    """It is started when first needed, and again if it has been killed. Its forks outlast it."""

    def __init__(self, *python_arguments: str) -> None:
        self._command = [sys.executable, *python_arguments]
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._version: object = None
        atexit.register(self._stop)

    def control(self, env: Mapping[str, str], version: object = None) -> socket.socket:
        """`env` is for one that must be started. One of another `version` is replaced."""
        with self._lock:
            if self._running and (self._running[0].poll() is not None or version != self._version):
                self._stop()
            self._running, self._version = self._running or self._start(env), version
            return self._running[1]

    def _start(self, env: Mapping[str, str]) -> tuple[subprocess.Popen[bytes], socket.socket]:
        ours, theirs = socket_pair()
        with theirs:
            process = subprocess.Popen(
                self._command,
                stdin=theirs.fileno(),
                stdout=DEVNULL,
                env=env,
                start_new_session=True,
            )
        return process, ours

    def _stop(self) -> None:
        if self._running:
            (process, control), self._running = self._running, None
            control.close()
            process.kill()
            process.wait(_EXIT_S)


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """The first is for an event loop, and the second for a child."""
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    return ours, theirs


async def hand_over(control: socket.socket, descriptors: Sequence[int]) -> None:
    while True:
        try:
            socket.send_fds(control, [b"."], descriptors)
        except BlockingIOError:  # A loop can wake only one of the many that may wait for it.
            await asyncio.sleep(_RETRY_S)
        else:
            return
