"""A helper process: one of our modules, run as a program that answers one call at a time.

The module ends with `serve(function)`. Arguments and answers travel pickled, and an answer that is
an exception is raised in the caller. Only this module's two ends ever write to the pipes.
"""

import asyncio
import contextlib
import logging
import os
import pickle
import select
import socket
import struct
import subprocess
import sys
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from rolloutd.system.child import start_tethered

log = logging.getLogger(__name__)

_PYTHON = sys.executable, "-P", "-m"
_LENGTH = struct.Struct("<Q")  # Before each answer, as an event loop cannot unpickle from a pipe.
_EXIT_S = 5


class Ended(OSError):
    def __init__(self, module: str, status: int | None) -> None:
        super().__init__(f"the process {module} ended with status {status}")


def serve(function: Callable[..., Any]) -> NoReturn:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not pass for an answer.
    with contextlib.suppress(EOFError, ConnectionError):  # The caller has left.
        while True:
            answer = pickle.dumps(function(*pickle.load(sys.stdin.buffer)))
            answers.writelines((_LENGTH.pack(len(answer)), answer))
            answers.flush()
    os._exit(0)  # Nothing is left to write, and the connections need no goodbye.


class Helper:
    """The end of a caller that blocks. The process starts at once, and ends with its socket."""

    def __init__(self, *command: str, timeout_s: float | None = None, **options: Any) -> None:
        """`command` is the module and its arguments. `options` are those of `Popen`."""
        self._module, (self._socket, theirs) = command[0], socket.socketpair()
        with contextlib.ExitStack() as stack, theirs:
            stack.enter_context(self._socket).settimeout(timeout_s)
            self._answers = stack.enter_context(self._socket.makefile("rb"))
            options |= {"stdin": theirs, "stdout": theirs}
            self.process = subprocess.Popen([*_PYTHON, *command], **options)
            stack.callback(stack.enter_context(self.process).kill)
            self.close = weakref.finalize(self, stack.pop_all().close)

    def send(self, *arguments: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` says how it has ended.
            self._socket.sendall(pickle.dumps(arguments))

    @property
    def has_answered(self) -> bool:
        (poller := select.poll()).register(self._socket, select.POLLIN)
        return bool(poller.poll(0))

    def receive(self) -> Any:
        try:
            self._answers.read(_LENGTH.size)
            answer = pickle.load(self._answers)
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            self.close()
            raise Ended(self._module, self.process.returncode) from None
        return _result(answer)


class AsyncHelper:
    """The process starts with the first call at the latest, and never outlives this one."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._process: asyncio.subprocess.Process | None = None

    async def start(self) -> asyncio.subprocess.Process:
        if self._process is None or self._process.returncode is not None:
            await self.close()
            self._process = await start_tethered(
                (*_PYTHON, self._module), 0, share_input=True, stdout=subprocess.PIPE
            )
        return self._process

    async def call(self, *arguments: Any) -> Any:
        """Make one call at a time. One that is cancelled kills the process."""
        request, process = pickle.dumps(arguments), await self.start()
        assert process.stdin
        assert process.stdout
        try:
            if not process.stdin.is_closing():  # Otherwise the read finds that it has ended.
                process.stdin.write(request)
            (length,) = _LENGTH.unpack(await process.stdout.readexactly(_LENGTH.size))
            answer = await process.stdout.readexactly(length)
        except BaseException as error:
            await self.close()
            if isinstance(error, EOFError | ConnectionError):
                raise Ended(self._module, process.returncode) from None
            raise
        return _result(pickle.loads(answer))

    async def close(self) -> None:
        process, self._process = self._process, None
        if process and process.stdin:
            if not process.stdin.is_closing():
                process.stdin.transport.abort()  # Its tether kills it.
            try:
                await asyncio.wait_for(process.communicate(), _EXIT_S)
            except TimeoutError:
                log.warning("%s (%d) is stuck, perhaps on its disk", self._module, process.pid)


def _result(answer: Any) -> Any:
    if isinstance(answer, Exception):
        raise answer
    return answer
