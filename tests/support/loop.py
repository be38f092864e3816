"""Runs services on an event loop in another thread, so that tests can use the blocking client."""

import asyncio
import contextlib
import threading
import time

import uvloop

from rolloutd.system.aio import run_together


def until(condition, timeout=20):
    """Returns the first true value of `condition()`."""
    began = time.monotonic()
    while not (value := condition()):
        waited_s = time.monotonic() - began
        assert waited_s < timeout, "the condition never held"
        time.sleep(min(0.01 + waited_s / 20, 0.05))  # Most conditions are calls to a service.
    return value


class Loop:
    def __init__(self):
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    def call(self, function, *args):
        async def call():
            return function(*args)

        return self.run(call())

    def start(self, coroutine):
        return Background(self, self.call(asyncio.create_task, coroutine))

    def enter(self, manager, work=None):
        """Keeps an async context open, running `work(value)`. Gives the value and a handle."""
        entered = self.call(asyncio.Future)

        async def hold():
            async with manager as value:
                entered.set_result(value)
                await (work(value) if work else asyncio.Future())

        background = self.start(hold())
        self.run(asyncio.wait([entered, background.task], return_when=asyncio.FIRST_COMPLETED))
        if not entered.done():
            background.task.result()
        return entered.result(), background

    def close(self):
        self.run(self._loop.shutdown_default_executor())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class Background:
    def __init__(self, loop, task):
        self.task = task
        self._loop = loop

    def stop(self):
        """Raises whatever the task failed with."""

        async def stop():
            self.task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self.task

        self._loop.run(stop())


class Proxy:
    """A TCP proxy on loopback that counts connections, and can cut them or swallow a reply."""

    def __init__(self, port):
        self.connections = 0
        self.refusing = False
        self.drop_reply_to = None  # Cut the connection when a request with these bytes is answered.
        self.port = port  # Where new connections go.
        self._writers = set()

    @contextlib.asynccontextmanager
    async def serve(self):
        async with await asyncio.start_server(self._connect, "127.0.0.1", 0) as server:
            try:
                yield server.sockets[0].getsockname()[1]
            finally:
                self.cut()

    def cut(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _connect(self, reader, writer):
        self.connections += 1
        doomed, writers = False, [writer]

        async def forward():
            nonlocal doomed
            while data := await reader.read(1 << 16):
                if self.drop_reply_to and self.drop_reply_to in data:
                    doomed, self.drop_reply_to = True, None
                writers[1].write(data)

        async def back(upstream):
            while (data := await upstream.read(1 << 16)) and not doomed:
                writer.write(data)

        try:
            if not self.refusing:
                upstream, upstream_writer = await asyncio.open_connection("127.0.0.1", self.port)
                writers.append(upstream_writer)
                self._writers.update(writers)
                await run_together(forward(), back(upstream))
        except (ConnectionError, RuntimeError):
            pass  # One side has gone, which ends the other below.
        finally:
            self._writers.difference_update(writers)
            for end in writers:
                end.close()
