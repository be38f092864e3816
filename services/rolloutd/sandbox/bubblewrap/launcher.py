"""This process's side of the sockets to the launcher and the keepers. See `keeper`."""

import asyncio
import atexit
import marshal
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

from rolloutd.sandbox.base import SandboxLost
from rolloutd.sandbox.bubblewrap.keeper.wire import LENGTH

_MAIN = "import sys; sys.path.append(sys.argv.pop()); import keeper.launcher as l; l.main()"
_READ_BYTES = 1 << 20
_RETRY_S = 0.005
_EXIT_S = 5


class _Launcher:
    """One for the process. It is started when first needed, and again if it has been killed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        atexit.register(self._stop)

    @property
    def control(self) -> socket.socket:
        with self._lock:
            if self._running and self._running[0].poll() is not None:
                self._stop()
            self._running = self._running or self._start()
            return self._running[1]

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        command = [sys.executable, "-I", "-S", "-Xutf8", "-c", _MAIN, str(Path(__file__).parent)]
        # A Python that was built as a shared library may need this one variable.
        env = {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
        ours, theirs = control_pair()
        with theirs:
            process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=DEVNULL, env=env, start_new_session=True
            )
        return process, ours

    def _stop(self) -> None:
        if self._running:
            (process, control), self._running = self._running, None
            control.close()
            process.kill()  # Its keepers do not need it.
            process.wait(_EXIT_S)


launcher = _Launcher()


def control_pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    ours.setblocking(False)
    return ours, theirs


async def ask(
    control: socket.socket, request: object, *, passing: socket.socket | None = None
) -> tuple[Any, list[int]]:
    """Gives the reply and its descriptors. Raises `SandboxLost`, or the OSError that it holds."""
    loop, body = asyncio.get_running_loop(), marshal.dumps(request)  # type: ignore[arg-type]
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        try:
            await _hand_over(control, [theirs, passing] if passing else [theirs])
            theirs.close()
            await loop.sock_sendall(ours, LENGTH.pack(len(body)) + body)
            await readable(ours)
            descriptors, reply = socket.recv_fds(ours, 1, 1)[1], bytearray()
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            while data := await loop.sock_recv(ours, _READ_BYTES):
                reply += data
            number, value = marshal.loads(reply)
        except (OSError, EOFError):
            raise SandboxLost("the sandbox was ended from outside") from None
    if number:
        raise OSError(number, value)
    return value, descriptors


async def _hand_over(control: socket.socket, sockets: Sequence[socket.socket]) -> None:
    while True:
        try:
            socket.send_fds(control, [b"."], [one.fileno() for one in sockets])
        except BlockingIOError:  # A loop can wake only one of the many that may wait for it.
            await asyncio.sleep(_RETRY_S)
        else:
            return


async def readable(connection: socket.socket) -> None:
    loop, event, descriptor = asyncio.get_running_loop(), asyncio.Event(), connection.fileno()
    loop.add_reader(descriptor, event.set)
    try:
        await event.wait()
    finally:
        loop.remove_reader(descriptor)
