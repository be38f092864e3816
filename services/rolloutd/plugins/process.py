"""The service's end of one plugin process, which `launcher` forks."""

import asyncio
import contextlib
import itertools
import os
import site
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Self

import msgspec

from rolloutd.errors import Error
from rolloutd.plugins.protocol import Answer, Call, Outcome, Ready, Setup, frame, overran, receive
from rolloutd.system.launcher import Launcher, hand_over, socket_pair

_START_TIMEOUT_S = 300  # A judge's module may load a model.
_END_TIMEOUT_S = 30
# The collector would take a third of the start, and find nothing. Each host undoes this.
_MAIN = f"import gc; gc.set_threshold(100_000); import {__package__}.launcher as l; l.main()"
_PIPES_CLOSED = (asyncio.IncompleteReadError, ConnectionError, RuntimeError)

_launcher = Launcher("-P", "-c", _MAIN)


class PluginError(Error):
    """A judge or filter gave no result."""


class ServerError(PluginError):
    """A judge that asks a server gave no result."""


class PossibleOutage(ServerError):
    """What a judge or filter depends on may only be down or busy."""


class Process:
    """Takes a call whenever none of its calls is computing, and is killed if it falls silent."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, leash: socket.socket
    ) -> None:
        self._reader, self._writer, self._leash = reader, writer, leash
        self.ready = Ready()
        self.on_change: Callable[[], None] = lambda: None
        self._is_usable = True
        self._ids = itertools.count(1)
        self._calls: dict[int, tuple[Call, asyncio.Future[Outcome | None]]] = {}
        self._held_by: int | None = None  # The call that keeps others out.
        self._is_alone = False  # That call keeps them out even while it waits.
        self._has_leftovers = False  # A cancelled call may have left threads or children behind.
        self._is_stuck = False
        self._watchdog: asyncio.TimerHandle | None = None
        self._listening: asyncio.Task[None]

    @classmethod
    async def start(cls, setup: Setup) -> Self:
        """Raises PluginError with the cause."""
        try:
            process = cls(*await _forked())
        except OSError as error:
            raise PluginError(f"cannot start a judge process: {error}") from None
        try:
            await process._set_up(setup)
        except _PIPES_CLOSED:
            raise PluginError(f"a judge, as it loaded, {await process._kill()}") from None
        except BaseException:
            await process._kill()
            raise
        return process

    @property
    def load(self) -> int:
        """The calls in flight."""
        return len(self._calls)

    @property
    def has_ended(self) -> bool:
        return self._listening.done()

    def has_room(self, *, alone: bool) -> bool:
        return self._is_usable and self._held_by is None and not (alone and self._calls)

    def send(self, call: Call, *, alone: bool) -> asyncio.Future[Outcome | None]:
        """The future gives None if the process ended while other calls shared it.

        If the caller leaves, the call runs to its end, so that the process stays usable.
        """
        call = msgspec.structs.replace(call, id=next(self._ids))
        outcome = asyncio.get_running_loop().create_future()
        self._calls[call.id] = call, outcome
        self._held_by, self._is_alone = call.id, alone
        with contextlib.suppress(*_PIPES_CLOSED):  # The listener is about to find that out.
            self._writer.write(frame(call))
        if self.load == 1:
            self._reset_watchdog()
        return outcome

    async def close(self) -> None:
        self._terminate()
        await self._listening

    async def _set_up(self, setup: Setup) -> None:
        try:
            async with asyncio.timeout(_START_TIMEOUT_S):
                self._writer.write(frame(setup))
                self.ready = await receive(self._reader, Ready)
        except TimeoutError:
            raise PluginError(f"a judge process did not start in {_START_TIMEOUT_S} s") from None
        if self.ready.error:
            raise PluginError(self.ready.error)
        self._listening = asyncio.create_task(self._listen())

    async def _listen(self) -> None:
        with contextlib.suppress(*_PIPES_CLOSED, msgspec.DecodeError):
            while self._calls or not self._has_leftovers:
                self._take(await receive(self._reader, Answer))
        ending = await self._kill()
        for call, future in self._calls.values():
            outcome = overran(call.timeout_s) if self._is_stuck else Outcome(ending)
            if not future.done():
                future.set_result(outcome if self.load == 1 else None)
        self._calls.clear()
        self._reset_watchdog()
        self.on_change()

    def _take(self, answer: Answer) -> None:
        if answer.call_id == self._held_by and (answer.outcome or not self._is_alone):
            self._held_by = None
        if answer.outcome:
            _, future = self._calls.pop(answer.call_id)
            self._has_leftovers |= answer.outcome.timed_out
            if not future.done():
                future.set_result(answer.outcome)
        self._reset_watchdog()
        self.on_change()

    def _reset_watchdog(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()
        if self._calls:
            call, _ = next(iter(self._calls.values()))
            self._watchdog = asyncio.get_running_loop().call_later(call.silence_s, self._give_up)

    def _give_up(self) -> None:
        self._is_stuck = True
        self._terminate()

    def _terminate(self) -> None:
        self._is_usable = False
        with contextlib.suppress(OSError):  # The tether has ended.
            self._leash.shutdown(socket.SHUT_WR)
        self._writer.transport.abort()

    async def _kill(self) -> str:
        """Gives the words for how the process ended."""
        self._terminate()
        with self._leash, contextlib.suppress(OSError):  # TimeoutError is one too.
            async with asyncio.timeout(_END_TIMEOUT_S):
                if status := await asyncio.get_running_loop().sock_recv(self._leash, 1):
                    return f"ended its process with status {status[0]}"
        return "lost its process"


async def _forked() -> tuple[asyncio.StreamReader, asyncio.StreamWriter, socket.socket]:
    """Gives the streams to a new process, and its leash. Raises OSError."""
    with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
        calls, leash = pairs = socket_pair(), socket_pair()
        for own, other in pairs:
            ours.enter_context(own)
            theirs.enter_context(other)
        theirs.callback(os.close, folder := os.open(".", getattr(os, "O_PATH", os.O_RDONLY)))
        control = _launcher.control(os.environ, _what_python_starts_from())
        await hand_over(control, [calls[1].fileno(), leash[1].fileno(), 2, folder])
        ours.pop_all()
    opening = asyncio.create_task(asyncio.open_unix_connection(sock=calls[0]))
    try:
        return *await asyncio.shield(opening), leash[0]
    except asyncio.CancelledError:  # uvloop would close the socket's descriptor behind its back.
        leash[0].close()
        (await opening)[1].close()
        raise


def _what_python_starts_from() -> object:
    """It changes when a package is installed, so that a reload can use that."""
    folders = map(Path, [*site.getsitepackages(), site.getusersitepackages()])
    variables = {name: os.environ[name] for name in os.environ if name.startswith("PYTHON")}
    return variables, [folder.stat().st_mtime_ns for folder in folders if folder.exists()]
