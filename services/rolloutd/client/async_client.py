"""The client for asyncio."""

import asyncio
import contextvars
import functools
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from rolloutd.client.batch import Batch
from rolloutd.client.client import Client
from rolloutd.client.connection import CANCELLATION, Cancellation

P = ParamSpec("P")
T = TypeVar("T")

_CALLS_AT_ONCE = 256


def _awaitable(
    method: Callable[Concatenate[Client, P], T],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._run(functools.partial(method, self._client, *args, **kwargs))

    return call


class AsyncClient:
    """`Client` with the same arguments and methods, each awaited. Cancelling a call ends it.

    Calls run in threads, so that reading a large batch does not hold up the event loop.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._client = Client(*args, **kwargs)
        self._threads = ThreadPoolExecutor(_CALLS_AT_ONCE, "rolloutd")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Closes the connection. The run goes on."""
        await asyncio.to_thread(self._client.close)
        self._threads.shutdown(wait=False)

    async def batches(self, batch_size: int, **options: Any) -> AsyncIterator[Batch]:
        """`Client.batches`, for `async for`."""
        batches = self._client.batches(batch_size, **options)
        while batch := await self._run(lambda: next(batches, None)):
            yield batch

    produce_batch = _awaitable(Client.produce_batch)
    evaluate = _awaitable(Client.evaluate)
    start = _awaitable(Client.start)
    update_weights = _awaitable(Client.update_weights)
    release_memory = _awaitable(Client.release_memory)
    restore_memory = _awaitable(Client.restore_memory)
    pause_produce = _awaitable(Client.pause_produce)
    continue_produce = _awaitable(Client.continue_produce)
    accept_changes = _awaitable(Client.accept_changes)
    steer = _awaitable(Client.steer)
    reload = _awaitable(Client.reload)
    save = _awaitable(Client.save)
    resume = _awaitable(Client.resume)
    put_groups = _awaitable(Client.put_groups)
    query = _awaitable(Client.query)
    get_groups = _awaitable(Client.get_groups)
    search = _awaitable(Client.search)
    prompts = _awaitable(Client.prompts)
    add_prompts = _awaitable(Client.add_prompts)
    retire_prompts = _awaitable(Client.retire_prompts)
    evaluations = _awaitable(Client.evaluations)
    status = _awaitable(Client.status)

    async def _run(self, call: Callable[[], T]) -> T:
        context, cancellation = contextvars.copy_context(), Cancellation()
        context.run(CANCELLATION.set, cancellation)
        try:
            return await asyncio.wrap_future(self._threads.submit(context.run, call))
        finally:
            cancellation.set()
