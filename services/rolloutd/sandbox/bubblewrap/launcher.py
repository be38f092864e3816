"""This process's side of the sockets to the launcher and the keepers. See `keeper`."""

import asyncio
import marshal
import os
import socket
from pathlib import Path
from typing import Any

from rolloutd.sandbox.base import SandboxLost
from rolloutd.sandbox.bubblewrap.keeper.wire import LENGTH
from rolloutd.system.launcher import Launcher, hand_over, socket_pair

_MAIN = "import sys; sys.path.append(sys.argv.pop()); import keeper.launcher as l; l.main()"
_READ_BYTES = 1 << 20

_launcher = Launcher("-I", "-S", "-Xutf8", "-c", _MAIN, str(Path(__file__).parent))


def launchers_socket() -> socket.socket:
    # A Python that was built as a shared library may need this one variable.
    env = {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
    return _launcher.control(env)


async def ask(
    control: socket.socket, request: object, *, passing: socket.socket | None = None
) -> tuple[Any, list[int]]:
    """Gives the reply and its descriptors. Raises `SandboxLost`, or the OSError that it holds."""
    loop, body = asyncio.get_running_loop(), marshal.dumps(request)  # type: ignore[arg-type]
    ours, theirs = socket_pair()
    with ours, theirs:
        try:
            await hand_over(control, [one.fileno() for one in (theirs, passing) if one])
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


async def readable(connection: socket.socket) -> None:
    loop, event, descriptor = asyncio.get_running_loop(), asyncio.Event(), connection.fileno()
    loop.add_reader(descriptor, event.set)
    try:
        await event.wait()
    finally:
        loop.remove_reader(descriptor)
