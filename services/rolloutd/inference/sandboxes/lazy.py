"""One try at a rollout has one sandbox. It starts when first needed, and lasts until it is judged.

Once the sandbox has failed, the try cannot be scored, whoever caught the error.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any

import msgspec

from rolloutd.config.task import Task
from rolloutd.core.group import read_group
from rolloutd.inference.interrupt import Interrupt
from rolloutd.sandbox.base import SandboxError, SandboxLost, SandboxUnavailable
from rolloutd.sandbox.running import Amend, Running, Sandboxes
from rolloutd.sandbox.steps import Other, Read, Result, Run, Step, Write, perform
from rolloutd.v1 import rollout_pb2 as pb

FAILURES = (SandboxError, SandboxLost, SandboxUnavailable)

Repeat = Callable[[Running, Any], Awaitable[object]]


class Taken(msgspec.Struct, omit_defaults=True):
    """A step in the journal."""

    step: Run | Read | Write | Other
    code: int | None = 0  # As in its result. None if it was cut short, or has none.


class LazySandbox:
    def __init__(self, sandboxes: Sandboxes, task: Task, prompt: pb.Group) -> None:
        self._sandboxes, self._task, self._prompt = sandboxes, task, prompt
        self.amend: Amend | None = None
        self.repeaters: dict[str, Repeat] = {}  # By the kind of an `Other` step.
        self.earlier: list[Taken] = []  # What it is rebuilt from.
        self.is_gone = False  # The agent has ended elsewhere, and cannot be replayed.
        self.failure: Exception | None = None
        self.failed = Interrupt()
        self._start: asyncio.Task[Running] | None = None
        self._stack = AsyncExitStack()
        self._starting: tuple[float, float | None] | None = None  # From when, until when.
        self._agent_has_ended = self._is_removed = False

    @property
    def is_used(self) -> bool:
        return bool(self._start or self.earlier)

    def clock(self) -> float:
        """In seconds. It stands still while the sandbox starts, which can take an image's build."""
        now = time.monotonic()
        began, ended = self._starting or (now, now)
        return now - ((ended or now) - began)

    async def running(self) -> Running:
        """Raises one of `FAILURES`. Cancelling one caller leaves the start to the others."""
        if self.failure or self._is_removed:
            raise self.failure or SandboxError("the rollout has ended")
        if not self._start:
            self._starting = time.monotonic(), None
            self._start = asyncio.create_task(self._started())
        return await asyncio.shield(self._start)

    async def take(self, step: Step) -> Result:
        running = await self.running()
        with self._noting_failure():
            return await perform(step, running)

    async def end_agent(self) -> None:
        """A judge never meets a process of the agent's."""
        self._agent_has_ended = True
        if self._start:
            with self._noting_failure():
                await (await self.running()).instance.end_processes()

    async def remove(self) -> None:
        self._is_removed = True
        if start := self._start:
            start.cancel()
            await asyncio.wait([start])
            with suppress(asyncio.CancelledError):
                start.exception()  # Whoever needed the sandbox has been told.
            await self._stack.aclose()

    async def _started(self) -> Running:
        began = time.monotonic()
        try:
            with self._noting_failure():
                if self.is_gone:
                    raise SandboxError("the rollout is judged again, and its sandbox is gone")
                starting = self._sandboxes.running(self._task, read_group(self._prompt), self.amend)
                running = await self._stack.enter_async_context(starting)
                for taken in self.earlier:
                    await self._repeat(taken, running)
                if self._agent_has_ended and self.earlier:
                    await running.instance.end_processes()
                return running
        finally:
            self._starting = began, time.monotonic()

    async def _repeat(self, taken: Taken, running: Running) -> None:
        """The model's later turns rest on the first results, so a rebuild must give the same."""
        if isinstance(step := taken.step, Other):
            await self.repeaters[step.kind](running, step.data)
        elif not isinstance(step, Read):
            code = (await perform(step, running)).code
            if taken.code not in (None, code):
                what = step.command if isinstance(step, Run) else step.path
                raise SandboxError(
                    f"the sandbox cannot be rebuilt: {what!r:.200} gave {code}, and {taken.code} "
                    "the first time"
                )

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except FAILURES as failure:
            self.failure = self.failure or failure
            self.failed.set()
            raise


@asynccontextmanager
async def unless_one_fails(sandboxes: Iterable[LazySandbox]) -> AsyncIterator[None]:
    """Ends the block with the failure as soon as there is one, whatever else the block raises."""
    watched, cut = list(sandboxes), Interrupt()
    try:
        with ExitStack() as stack:
            for sandbox in watched:
                stack.enter_context(sandbox.failed.calling(cut.set))
            async with cut.cutting_short(grace_s=0):
                yield
    except Exception:
        if not cut.is_set:
            raise
    if cut.is_set:
        raise next(one.failure for one in watched if one.failure)
