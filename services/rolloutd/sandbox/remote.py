"""Lends sandboxes to the judges' processes, over a Unix socket, each under a secret key."""

import asyncio
import secrets
import sys
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from typing import Protocol

import msgspec

from rolloutd.core.sandbox import Sandbox
from rolloutd.errors import Unavailable
from rolloutd.sandbox.base import SandboxError
from rolloutd.sandbox.running import Running
from rolloutd.sandbox.steps import Result, Step, SteppedSandbox
from rolloutd.system.aio import run_together

_LINE_BYTES = 64 << 20


class Lendable(Protocol):
    async def running(self) -> Running: ...

    async def take(self, step: Step) -> Result: ...


class Lender:
    def __init__(self, path: str) -> None:
        self._path = path
        self._lent: dict[str, Lendable] = {}

    @contextmanager
    def lent(self, sandboxes: Mapping[int, Lendable]) -> Iterator[dict[int, str]]:
        """Gives an address for each, which works until the block ends."""
        keys = {number: secrets.token_hex(16) for number in sandboxes}
        self._lent |= {key: sandboxes[number] for number, key in keys.items()}
        try:
            yield {number: f"{self._path}#{key}" for number, key in keys.items()}
        finally:
            for key in keys.values():
                del self._lent[key]

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError, msgspec.DecodeError):
            key, step = msgspec.json.decode(await reader.readline(), type=tuple[str, Step])
            # A judge that has overrun its time must leave no command running.
            await run_together(self._reply(key, step, writer), reader.read(1))

    async def _reply(self, key: str, step: Step, writer: asyncio.StreamWriter) -> None:
        reply: Result | str = "its rollout has been judged"
        if sandbox := self._lent.get(key):
            try:
                reply = await sandbox.take(step)
            except (Unavailable, SandboxError) as error:  # The sandbox's owner knows, and acts.
                reply = str(error)
        writer.write(msgspec.json.encode(reply))
        await writer.drain()


@asynccontextmanager
async def lending() -> AsyncIterator[Lender]:
    name = f"rolloutd-{secrets.token_hex(16)}"
    # An abstract socket leaves no file behind. A sandbox, with a network of its own, cannot see it.
    path = f"\0{name}" if sys.platform == "linux" else f"/tmp/{name}"
    lender = Lender(path)
    server = await asyncio.start_unix_server(lender.answer, path, limit=_LINE_BYTES)
    with closing(server):
        yield lender


def borrowed(address: str) -> Sandbox:
    path, _, key = address.partition("#")

    async def take(step: Step) -> Result:
        reader, writer = await asyncio.open_unix_connection(path)
        with closing(writer):
            writer.write(msgspec.json.encode((key, step)) + b"\n")
            reply: Result | str = msgspec.json.decode(await reader.read(), type=Result | str)
        if isinstance(reply, str):
            raise SandboxError(reply)
        return reply

    return SteppedSandbox(take)
