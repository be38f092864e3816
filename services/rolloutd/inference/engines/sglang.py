"""A running SGLang server, over HTTP."""

import asyncio
import time
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import aiohttp
import msgspec

from rolloutd.errors import brief
from rolloutd.inference.engines import sglang_wire as wire
from rolloutd.inference.engines.base import (
    UNLABELLED,
    Engine,
    EngineError,
    Refused,
    Request,
    ServerInfo,
    Stuck,
    Take,
    Unreachable,
)

T = TypeVar("T")

_CONTROL_TIMEOUT_S = 10
_LOAD_TIMEOUT_S = 1_800
_KEEP_ALIVE_S = 2  # SGLang closes idle connections after 5.
_DEFAULT_MAX_RUNNING = 256
# After any other failure to load, part of the new weights may be in place.
_NOTHING_LOADED = ("Failed to get weights iterator", "Failed to get model loader", "api_key")


class SGLang(Engine):
    def __init__(
        self,
        name: str,
        url: str,
        *,
        api_key: str | None,
        admin_api_key: str | None,
        abort_timeout_s: float,
    ) -> None:
        self.name = name
        self._url = url
        self._user = _headers(api_key)
        self._admin = _headers(admin_api_key or api_key)
        self._abort_timeout_s = abort_timeout_s
        self._settings: wire.ServerSettings | None = None
        self._incremental = False

    async def run(self) -> None:
        # With no limit on connections, an abort or a probe never queues behind generation. Control
        # calls use a new connection each, since the server may be closing an idle one.
        requests = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S)
        control = aiohttp.TCPConnector(limit=0, force_close=True)
        async with (
            aiohttp.ClientSession(connector=requests) as self._requests,
            aiohttp.ClientSession(connector=control) as self._control,
        ):
            await self._keep_up()

    async def _keep_up(self) -> None:
        await asyncio.Future()  # Someone else runs the server.

    async def probe(self) -> ServerInfo:
        # /health would generate a token, and hangs while the server is paused. This always answers.
        known, self._settings = self._settings, None
        version = (await self._get("/model_info", wire.ModelInfo)).weight_version
        if known is None or version == UNLABELLED:  # It may have restarted with other flags.
            known = await self._get("/server_info", wire.ServerSettings)
        self._settings, self._incremental = known, known.incremental_streaming_output
        # One more than the longest input, so that a response can be continued at any length.
        max_length = known.max_req_input_len + 1
        return ServerInfo(version, max_length, known.max_running or _DEFAULT_MAX_RUNNING)

    async def generate(self, request: Request, take: Take) -> None:
        body = wire.encode_request(request, incremental=self._incremental)
        async with self._open(self._requests, "/generate", self._user, body, None) as response:
            if not wire.streams(request):
                return take(wire.decode_reply(await response.read(), taken=0))
            taken, finished, unread = 0, False, bytearray()
            async for data in response.content.iter_any():
                for event in wire.complete_events(unread, data):
                    chunk = wire.decode_reply(event, taken)
                    taken, finished = taken + len(chunk.ids), bool(chunk.finish)
                    take(chunk)
        if not finished:
            raise EngineError("SGLang's stream ended before its request did")
        return None

    async def abort(self, request_ids: Collection[str] | None) -> None:
        if request_ids is None:
            await self._post("/abort_request", {"abort_all": True})
        for request_id in request_ids or ():
            await self._post("/abort_request", {"rid": request_id})

    async def clear(self) -> None:
        deadline = time.monotonic() + self._abort_timeout_s
        while True:
            try:
                return await self._post("/flush_cache", {})
            except Refused as refusal:  # It is busy, or else the abort will be refused too.
                await self.abort(None)
                if time.monotonic() > deadline:
                    raise Stuck(f"a request goes on after being aborted ({refusal})") from None
            await asyncio.sleep(0.05)

    async def load(self, path: str, version: str) -> None:
        body = {"model_path": path, "weight_version": version, "flush_cache": True}
        try:
            await self._post("/update_weights_from_disk", body, _LOAD_TIMEOUT_S)
        except Refused as refusal:
            if any(sign in str(refusal) for sign in _NOTHING_LOADED):
                raise
            raise EngineError(str(refusal)) from None
        await self._post("/continue_generation", {})  # Requests to a paused server would hang.

    async def relabel(self, version: str) -> None:
        await self._post("/update_weight_version", {"new_version": version})
        await self._post("/continue_generation", {})

    async def _get(self, path: str, shape: type[T]) -> T:
        body = await self._send(path, self._user, None, _CONTROL_TIMEOUT_S)
        try:
            return msgspec.json.decode(body, type=shape)
        except msgspec.DecodeError as error:
            raise EngineError(f"{self._url}{path} does not answer like SGLang: {error}") from None

    async def _post(self, path: str, body: Any, timeout_s: float = _CONTROL_TIMEOUT_S) -> None:
        await self._send(path, self._admin, msgspec.json.encode(body), timeout_s)

    async def _send(
        self, path: str, headers: Mapping[str, str], body: bytes | None, timeout_s: float
    ) -> bytes:
        async with self._open(self._control, path, headers, body, timeout_s) as response:
            return await response.read()

    @asynccontextmanager
    async def _open(
        self,
        session: aiohttp.ClientSession,
        path: str,
        headers: Mapping[str, str],
        body: bytes | None,
        timeout_s: float | None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        method, timeout = "GET" if body is None else "POST", aiohttp.ClientTimeout(timeout_s)
        try:
            async with session.request(
                method, self._url + path, data=body, headers=headers, timeout=timeout
            ) as response:
                if response.status != 200:
                    raise wire.error_for(response.status, wire.error_message(await response.read()))
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unreachable(f"cannot reach SGLang at {self._url}: {brief(error)}") from None


def _headers(key: str | None) -> dict[str, str]:
    return {"Content-Type": "application/json"} | (
        {"Authorization": f"Bearer {key}"} if key else {}
    )
