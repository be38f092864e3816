"""The floor of moving a batch: its bytes through bare redis-py, plus a bare grpc.aio stream.

Run as a script, with a port and the batch's bytes, it is the other end of that stream.
"""

import asyncio
import os
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
import uvloop
from redis.asyncio import Redis

_MESSAGE_BYTES = 1 << 20


class Floor:
    """Each group is one Redis value, and both Redis commands and messages have about 1 MiB."""

    def __init__(self, redis_port: int, grpc_port: int, groups: int, group_bytes: int) -> None:
        self._ports = redis_port, grpc_port
        self._messages = _messages(groups * group_bytes)
        values = [(f"floor:{number}", os.urandom(group_bytes)) for number in range(groups)]
        at_once = max(1, _MESSAGE_BYTES // group_bytes)
        self._parts = [dict(values[start : start + at_once]) for start in range(0, groups, at_once)]

    def measure(self) -> dict[str, float]:
        """The seconds to put the batch, to get it, and to put it with a call for each group."""
        return uvloop.run(self._measure())

    async def _measure(self) -> dict[str, float]:
        async with (
            Redis(host="127.0.0.1", port=self._ports[0]) as self._redis,
            grpc.aio.insecure_channel(
                f"127.0.0.1:{self._ports[1]}", [("grpc.enable_http_proxy", 0)]
            ) as channel,
        ):
            self._get: Any = channel.unary_stream("/floor/Get")
            self._put: Any = channel.stream_unary("/floor/Put")
            self._put_one: Any = channel.unary_unary("/floor/PutOne")
            await asyncio.wait_for(channel.channel_ready(), 30)
            await _timed(self._upload, self._download, self._redis.ping)  # Warms the connections.
            put_s = await _timed(self._upload, self._write)
            get_s = await _timed(self._read, self._download)
            await self._delete()
            singly_s = await _timed(self._put_singly)
            await self._delete()
        return {"put": put_s, "get": get_s, "singly": singly_s}

    async def _delete(self) -> None:
        await self._redis.delete(*(key for part in self._parts for key in part))

    async def _put_singly(self) -> None:
        for part in self._parts:
            for key, value in part.items():
                await self._put_one(value)
                await self._redis.set(key, value)

    async def _write(self) -> None:
        for part in self._parts:
            await self._redis.mset(part)

    async def _read(self) -> object:
        return [await self._redis.mget(list(part)) for part in self._parts]

    async def _upload(self) -> None:
        await self._put(iter(self._messages))

    async def _download(self) -> object:
        return [message async for message in self._get(b"")]


async def _timed(*steps: Callable[[], Awaitable[object]]) -> float:
    began = time.perf_counter()
    results = [await step() for step in steps]
    seconds = time.perf_counter() - began
    del results
    return seconds


def _messages(count: int) -> list[bytes]:
    return [os.urandom(min(left, _MESSAGE_BYTES)) for left in range(count, 0, -_MESSAGE_BYTES)]


async def _serve(port: int, messages: list[bytes]) -> None:
    async def get(_request: bytes, _: Any) -> AsyncIterator[bytes]:
        for message in messages:
            yield message

    async def put(requests: AsyncIterator[bytes], _: Any) -> bytes:
        return b"%d" % sum([len(message) async for message in requests])

    async def put_one(request: bytes, _: Any) -> bytes:
        return b"%d" % len(request)

    handlers: dict[str, Any] = {
        "Get": grpc.unary_stream_rpc_method_handler(get),
        "Put": grpc.stream_unary_rpc_method_handler(put),
        "PutOne": grpc.unary_unary_rpc_method_handler(put_one),
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("floor", handlers)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1]), _messages(int(sys.argv[2]))))
