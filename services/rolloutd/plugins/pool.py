"""The plugin processes of a service.

They are started with exec and never forked, since a fork would inherit gRPC's threads and locks.
"""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import AsyncIterator
from typing import Self

import msgspec

from rolloutd.config import Config
from rolloutd.errors import SetupError
from rolloutd.plugins.protocol import HEADER, Call, Kind, Outcome, Setup, Spec, frame
from rolloutd.v1 import rollout_pb2

_TRIES = 3
_START_TIMEOUT_S = 300  # A judge's module may load a model.


class PluginError(Exception):
    """A judge or filter gave no result."""


class _Process:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process

    @classmethod
    async def start(cls, setup: Setup) -> Self:
        started = cls(
            await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", f"{__package__}.host"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                start_new_session=True,
            )
        )
        if error := (await started.exchange(setup, _START_TIMEOUT_S)).error:
            await started.kill()
            raise PluginError(error)
        return started

    @property
    def alive(self) -> bool:
        return self._process.returncode is None

    async def exchange(self, message: Setup | Call, timeout_s: float) -> Outcome:
        """Kills the process unless it answers in time."""
        writer, reader = self._process.stdin, self._process.stdout
        assert writer is not None
        assert reader is not None
        try:
            async with asyncio.timeout(timeout_s):
                writer.write(frame(message))
                (length,) = HEADER.unpack(await reader.readexactly(HEADER.size))
                return msgspec.msgpack.decode(await reader.readexactly(length), type=Outcome)
        except TimeoutError:
            await self.kill()
            return Outcome(f"did not finish within {timeout_s:g} s")
        except (asyncio.IncompleteReadError, ConnectionError, RuntimeError):  # The pipes closed.
            await self.kill()
            return Outcome(f"ended its process with status {self._process.returncode}")
        except asyncio.CancelledError:
            await self.kill()
            raise

    async def kill(self) -> None:
        if self.alive:
            with contextlib.suppress(ProcessLookupError):  # It has just exited.
                os.killpg(self._process.pid, signal.SIGKILL)
        await self._process.wait()


class PluginPool:
    def __init__(self, setup: Setup, size: int) -> None:
        self._setup = setup
        self._names = {(spec.kind, spec.task_name): spec.name for spec in setup.specs}
        self._free = asyncio.Semaphore(size)
        self._idle: list[_Process] = []
        self._calls: set[asyncio.Task[Outcome]] = set()

    async def judge(self, task_name: str, group: rollout_pb2.Group) -> Outcome:
        """Scores the one rollout in `group`."""
        return await self._call("judge", task_name, group)

    async def keep(self, task_name: str, group: rollout_pb2.Group) -> bool:
        return (await self._call("filter", task_name, group)).keep

    async def start_one(self) -> None:
        self._idle.append(await _Process.start(self._setup))

    async def close(self) -> None:
        for call in self._calls:
            call.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)
        await asyncio.gather(*(process.kill() for process in self._idle))

    async def _call(self, kind: Kind, task_name: str, group: rollout_pb2.Group) -> Outcome:
        call = Call(kind, task_name, group.SerializeToString())
        for _ in range(_TRIES):
            await self._free.acquire()  # Time in this queue does not count against the call.
            task = asyncio.create_task(self._exchange(call))
            self._calls.add(task)
            task.add_done_callback(self._calls.discard)
            # If the caller leaves, the call runs to its end, so that its process stays usable.
            outcome = await asyncio.shield(task)
            if not outcome.error:
                return outcome
        raise PluginError(f"the {kind} '{self._names[kind, task_name]}' {outcome.error}")

    async def _exchange(self, call: Call) -> Outcome:
        try:
            self._idle = [process for process in self._idle if process.alive]
            process = self._idle.pop() if self._idle else await _Process.start(self._setup)
            outcome = await process.exchange(call, self._setup.timeout_s)
            self._idle.append(process)
            return outcome
        except (PluginError, OSError) as error:
            return Outcome(f"could not be started again: {error}")
        finally:
            self._free.release()


@contextlib.asynccontextmanager
async def open_plugins(config: Config, *, only_filters: bool = False) -> AsyncIterator[PluginPool]:
    """Starts one process now, so that a wrong name fails at once, and more as they are needed.

    `only_filters` is for the buffer, which starts none until an outside producer needs a filter.
    """
    kinds: tuple[Kind, ...] = ("judge", "filter")
    specs = [
        Spec(kind, task.name, plugin.name, plugin.options)
        for task in config.tasks
        for kind, plugin in zip(kinds, (task.judge, task.filter), strict=True)
        if not plugin.is_none and (kind == "filter" or not only_filters)
    ]
    setup = Setup(str(config.folder), specs, config.inference.judge_timeout_s)
    pool = PluginPool(setup, config.inference.judge_processes)
    try:
        if specs and not only_filters:
            try:
                await pool.start_one()
            except PluginError as error:
                raise SetupError(f"starting the judges and filters: {error}") from None
        yield pool
    finally:
        await pool.close()
