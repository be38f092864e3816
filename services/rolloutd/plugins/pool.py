"""The plugin processes of a service.

They are started with exec and never forked, since a fork would inherit gRPC's threads and locks.
Each runs under a tether, so whatever a judge started ends with its process.
"""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Self

import msgspec

from rolloutd.config import Config
from rolloutd.config.task import Task
from rolloutd.errors import SetupError
from rolloutd.plugins import host
from rolloutd.plugins.judges.base import Columns, Score
from rolloutd.plugins.protocol import HEADER, Call, Kind, Outcome, Setup, Spec, frame
from rolloutd.system.child import tethered
from rolloutd.v1 import rollout_pb2

_PAUSES_S = (0, 0.05, 0.25)  # The pause before each try of a call.
_REMOTE_CALLS = 256
_START_TIMEOUT_S = 300  # A judge's module may load a model.


class PluginError(Exception):
    """A judge or filter gave no result."""


class _Process:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        self.ready = Outcome()  # The process's answer to its Setup.

    @classmethod
    async def start(cls, setup: Setup) -> Self:
        command = (sys.executable, "-P", "-m", f"{__package__}.host")
        started = cls(
            await asyncio.create_subprocess_exec(
                *tethered(command, grace_s=0, share_input=True),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                start_new_session=True,
            )
        )
        ready = await started.exchange(setup, _START_TIMEOUT_S)
        if ready.error:
            await started.kill()
            raise PluginError(ready.error)
        started.ready = ready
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
            with contextlib.suppress(ProcessLookupError):  # The process has just exited.
                os.kill(self._process.pid, signal.SIGTERM)  # The tether kills all beneath it.
        if self._process.stdin is not None:
            self._process.stdin.close()
        await self._process.wait()


class PluginPool:
    """Runs judges and filters in up to `size` processes, each with one call at a time.

    A call that fails or overruns is tried again, and raises PluginError after its last try.
    """

    def __init__(self, setup: Setup, size: int) -> None:
        self._setup = setup
        self._names = {(spec.kind, spec.task_name): spec.plugin["name"] for spec in setup.specs}
        self.judged_whole: list[str] = []  # The tasks whose judge needs whole groups.
        # A reward server's judge only waits, so it needs no process and many calls can overlap.
        self._remote: dict[tuple[Kind, str], host.Serve] = {}
        self._remote_free = asyncio.Semaphore(_REMOTE_CALLS)
        self._free = asyncio.Semaphore(size)
        self._idle: list[_Process] = []
        self._calls: set[asyncio.Task[Outcome]] = set()

    async def judge(
        self, task_name: str, group: rollout_pb2.Group, sampled_texts: dict[int, str] | None = None
    ) -> list[Score]:
        """Scores each rollout in `group`.

        A rollout that holds replies to the model needs its own turns in `sampled_texts`, by id.
        """
        call = Call("judge", task_name, group.SerializeToString(), sampled_texts or {})
        return (await self._call(call)).scores

    async def keep(self, task_name: str, group: rollout_pb2.Group) -> bool:
        return (await self._call(Call("filter", task_name, group.SerializeToString()))).keep

    async def start_one(self) -> None:
        self._idle.append(await _Process.start(self._setup))
        ready = self._idle[-1].ready
        self.judged_whole = ready.judged_whole
        for spec in self._setup.specs:
            if spec.kind == "judge" and spec.task_name in ready.judged_remotely:
                self._remote["judge", spec.task_name] = host.load(spec, Path(self._setup.folder))[0]

    async def close(self) -> None:
        for call in self._calls:
            call.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)
        await asyncio.gather(*(process.kill() for process in self._idle))

    async def _call(self, call: Call) -> Outcome:
        kind, task_name = call.kind, call.task_name
        for pause_s in _PAUSES_S:
            if pause_s:
                await asyncio.sleep(pause_s)
            remote = self._remote.get((kind, task_name))
            outcome = await (
                self._call_remote(remote, call) if remote else self._call_process(call)
            )
            if not outcome.error:
                return outcome
        raise PluginError(f"the {kind} '{self._names[kind, task_name]}' {outcome.error}")

    async def _call_remote(self, serve: host.Serve, call: Call) -> Outcome:
        try:
            async with self._remote_free, asyncio.timeout(self._setup.timeout_s):
                return await host.run(serve, call)
        except TimeoutError:
            return Outcome(f"did not finish within {self._setup.timeout_s:g} s")

    async def _call_process(self, call: Call) -> Outcome:
        await self._free.acquire()  # Time in this queue does not count against the call.
        task = asyncio.create_task(self._exchange(call))
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)
        # If the caller leaves, the call runs to its end, so that its process stays usable.
        return await asyncio.shield(task)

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


def _columns_of(task: Task) -> Columns:
    return Columns(task.dataset.label_key, task.dataset.apply_chat_template)


@contextlib.asynccontextmanager
async def open_plugins(config: Config, *, only_filters: bool = False) -> AsyncIterator[PluginPool]:
    """Starts one process now, so that a wrong name fails at once, and more as they are needed.

    `only_filters` is for the buffer, which starts none until an outside producer needs a filter.
    """
    kinds: tuple[Kind, ...] = ("judge", "filter")
    specs = [
        Spec(kind, task.name, plugin.model_dump(), _columns_of(task))
        for task in config.all_tasks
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
                raise SetupError(str(error)) from None
        yield pool
    finally:
        await pool.close()
