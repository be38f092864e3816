"""Small helpers for asyncio."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any


async def run_together(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Runs until the first ends, then cancels the others. Its error is raised as it is.

    The others are cancelled last to first, each after the one before has cleaned up.
    """
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await _stop(tasks[::-1])


async def _stop(tasks: list[asyncio.Task[object]]) -> None:
    interrupted = False
    for task in tasks:
        task.cancel()
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError:  # Cancelled while cleaning up: finish that first.
                interrupted = True
    errors = [error for task in tasks if not task.cancelled() and (error := task.exception())]
    if errors:
        raise errors[0]
    if interrupted:
        raise asyncio.CancelledError


async def wait_for_event(event: asyncio.Event, timeout: float) -> None:
    """Returns when the event is set or the time is up, and clears the event."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
    event.clear()
