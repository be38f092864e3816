"""Runs the user's code in a task of its own, so that nothing it raises can end one of ours.

In a shared task, a CancelledError that the code lets out looks like the service's own stop. And
asyncio stops the whole event loop when any task raises SystemExit or KeyboardInterrupt.
"""

import asyncio
import inspect
import logging
import threading
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple

from rolloutd.core import limits
from rolloutd.errors import brief
from rolloutd.system.aio import resolved

log = logging.getLogger(__name__)

_NOT_THE_USERS = ("asyncio", "contextlib", "rolloutd")

_in_users_code = ContextVar("in_users_code", default=False)
_left_running: set[asyncio.Task[Any]] = set()  # The loop itself holds only weak references.


class Returned(NamedTuple):
    result: Any = None
    error: BaseException | None = None


class Isolated:
    def __init__(self, function: Callable[[], Awaitable[Any]]) -> None:
        loop = asyncio.get_running_loop()
        if loop.get_task_factory() is None:
            loop.set_task_factory(_make_task)
        self.task = loop.create_task(_outcome_of(function))

    async def wait(self, timeout_s: float) -> Returned | None:
        """None if the code is still running."""
        await asyncio.wait([self.task], timeout=timeout_s)
        if not self.task.done():
            return None
        if self.task.cancelled():
            return Returned(error=asyncio.CancelledError("it cancelled its own task"))
        return self.task.result()

    @property
    def place(self) -> str:
        """The innermost line of the user's at which the code waits."""
        place = "a step of rolloutd's"
        step: Any = self.task.get_coro()
        while frame := getattr(step, "cr_frame", None):
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_USERS:
                place = f"{frame.f_code.co_filename}, line {frame.f_lineno}"
            step = step.cr_await
        return place


@asynccontextmanager
async def isolated(function: Callable[[], Awaitable[Any]]) -> AsyncIterator[Isolated]:
    """Code that outlasts the block is cancelled. If it ignores that, it is left running."""
    running = Isolated(function)
    try:
        yield running
    finally:
        if running.task.cancel():
            _left_running.add(running.task)
            running.task.add_done_callback(_left_running.discard)
            if await running.wait(limits.UNWIND_S) is None:
                log.warning("code that ignores its cancellation is left at %s", running.place)


async def call_off_loop(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A sync function gets a thread of its own, so one that never returns blocks nothing else."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    outcome: Future[Returned] = Future()  # A future cannot hold every error, such as StopIteration.

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(Returned(function(*args, **kwargs)))
            except BaseException as error:  # noqa: BLE001 - the caller gets it
                outcome.set_result(Returned(error=error))

    threading.Thread(target=copy_context().run, args=[run], daemon=True).start()
    result, error = await asyncio.wrap_future(outcome)
    if error is not None:
        raise error
    return await resolved(result)


def leaves(error: BaseException | None) -> Iterator[BaseException]:
    """The error, or each that an exception group holds."""
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from leaves(inner)
    elif error is not None:
        yield error


def with_place(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    return brief(error) + "".join(f" ({at.filename}, line {at.lineno})" for at in frames[-1:])


async def _outcome_of(function: Callable[[], Awaitable[Any]]) -> Returned:
    _in_users_code.set(True)
    try:
        return Returned(await function())
    except BaseException as error:  # noqa: BLE001 - the caller gets it
        return Returned(error=error)


def _make_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    """Guards the tasks that the user's code starts, as with `gather` or a `TaskGroup`."""
    if not (_in_users_code.get() and isinstance(work, Coroutine)):
        return asyncio.Task(work, loop=loop, **options)
    task = asyncio.Task(_without_exit(work), loop=loop, **options)
    task.add_done_callback(lambda _: work.close())  # It may be cancelled before it starts.
    return task


async def _without_exit(work: Coroutine[Any, Any, Any]) -> Any:
    try:
        return await work
    except (SystemExit, KeyboardInterrupt) as error:
        raise RuntimeError(f"a task raised {with_place(error)}") from error
