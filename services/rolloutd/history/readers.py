"""Reads a history in processes of their own, so that no query can slow or end a service.

A process starts with the first query that needs it, and runs at a low priority. It is killed if its
query overruns or its caller leaves. Only this module's two ends ever write to the pipes.
"""

import asyncio
import contextlib
import os
import pickle
import struct
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from rolloutd.config.services import History
from rolloutd.errors import Conflict, Error, LimitExceeded, NotFound
from rolloutd.history.reading import Reading
from rolloutd.system.child import start_tethered

P = ParamSpec("P")
T = TypeVar("T")

_PROCESSES = 2  # So one long search leaves a dashboard working.
_LENGTH = struct.Struct("<Q")


class Readers:
    """`location` is None for a run that keeps no history."""

    def __init__(self, location: str | None, settings: History | None) -> None:
        self.location, self._settings = location, settings or History()
        self._turns = asyncio.Semaphore(_PROCESSES)
        self._idle: list[Process] = []
        self._all: set[Process] = set()

    async def ask(
        self, query: Callable[Concatenate[Reading, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """The time limit includes the wait for a process."""
        if self.location is None:
            raise NotFound("this run keeps no history: its config has `history: null`")
        request = _frame((self.location, self._settings, query, args, kwargs))
        try:
            async with asyncio.timeout(limit_s := self._settings.search_timeout_s), self._turns:
                answer: T | Error = pickle.loads(await self._exchange(request))
        except TimeoutError:
            raise LimitExceeded(
                f"the history gave no answer in {limit_s:g} s. Narrow the query with `where`, or "
                "raise history.search_timeout_s."
            ) from None
        if isinstance(answer, Error):
            raise answer
        return answer

    async def close(self) -> None:
        await asyncio.gather(*map(self._end, list(self._all)))

    async def _exchange(self, request: bytes) -> bytes:
        process = await self._take()
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            process.stdin.write(request)
            (length,) = _LENGTH.unpack(await process.stdout.readexactly(_LENGTH.size))
            answer = await process.stdout.readexactly(length)
        except BaseException as error:
            await self._end(process)
            if isinstance(error, asyncio.IncompleteReadError | ConnectionError):
                raise Conflict(
                    f"the process that reads the history ended with status {process.returncode}"
                ) from None
            raise
        self._idle.append(process)
        return answer

    async def _take(self) -> Process:
        while self._idle:
            if (process := self._idle.pop()).returncode is None:
                return process
            await self._end(process)
        command = (sys.executable, "-P", "-m", __name__)
        self._all.add(process := await start_tethered(command, 0, share_input=True, stdout=PIPE))
        return process

    async def _end(self, process: Process) -> None:
        assert process.stdin is not None
        process.stdin.close()  # Its tether kills it.
        await process.communicate()
        self._all.discard(process)


@contextlib.asynccontextmanager
async def open_readers(location: str | None, settings: History | None) -> AsyncIterator[Readers]:
    readers = Readers(location, settings)
    try:
        yield readers
    finally:
        await readers.close()


def _frame(value: Any) -> bytes:
    return _LENGTH.pack(len(data := pickle.dumps(value))) + data


def _serve() -> None:
    os.nice(10)
    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not pass for an answer.
    reading = None
    while head := requests.read(_LENGTH.size):
        location, settings, query, args, kwargs = pickle.loads(requests.read(*_LENGTH.unpack(head)))
        reading = reading or Reading(location, settings)
        try:
            answer = query(reading, *args, **kwargs)
        except Error as error:
            answer = error
        answers.write(_frame(answer))
        answers.flush()


if __name__ == "__main__":
    _serve()
