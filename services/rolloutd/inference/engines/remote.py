"""The connections to a server in another process, for an engine and for a teacher."""

import asyncio
import logging
import socket
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec

from rolloutd.config import Config
from rolloutd.config.teacher import Teacher
from rolloutd.errors import brief
from rolloutd.inference.engines import labels, replies
from rolloutd.inference.engines.base import (
    Engine,
    EngineError,
    QueueFull,
    Refused,
    Scorer,
    Unreachable,
)
from rolloutd.system.addresses import is_this_machine

log = logging.getLogger(__name__)

T = TypeVar("T")

CONTROL_TIMEOUT_S = 10
SCORE_S = 300  # A server's first request may compile kernels.

_DECODED_ON_LOOP = 1 << 18  # Bytes of a reply.
_KEEP_ALIVE_S = 2  # Servers close idle connections after 5.
_GIVE_UP_S = 2


class Remote(Engine):
    """An engine whose server speaks HTTP."""

    max_stop_strings: int | None = 32

    def __init__(self, name: str, url: str, config: Config) -> None:
        settings = config.inference
        self.name = name
        self._url = url
        self._config = config
        self._user = self._admin = replies.headers_for(replies.key_in(settings.api_key))
        self._adapter: str | None = None  # The name that every request must give.
        self._decoding = asyncio.Lock()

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

    @abstractmethod
    async def _keep_up(self) -> None: ...

    def _note_label(self, label: str) -> None:
        self._adapter = label if labels.names_adapter(label) else None

    async def _serve_only(self, label: str, unload_route: str) -> None:
        """This also finds the adapters that an earlier service or a failed call has left behind."""
        await self.relabel(label)
        for model in (await self._get("/v1/models", replies.Models)).data:
            if labels.names_adapter(model.id) and model.id != label:
                try:
                    await self._post(unload_route, {"lora_name": model.id})
                except Refused as refusal:  # The new adapter serves all the same.
                    log.warning("worker %s keeps its adapter %s: %s", self.name, model.id, refusal)

    async def _decode(self, decode: Callable[..., T], reply: bytes | bytearray, *more: Any) -> T:
        """A pause brings every reply at once, and experts, top logprobs or masks make each huge."""
        if len(reply) <= _DECODED_ON_LOOP:
            return decode(reply, *more)
        async with self._decoding:  # One at a time, so that the service's workers take turns.
            return await asyncio.to_thread(decode, reply, *more)

    async def _get(self, path: str, shape: type[T], timeout_s: float = CONTROL_TIMEOUT_S) -> T:
        return replies.read(await self._send(path, self._user, None, timeout_s), shape)

    async def _post(
        self, path: str, body: Any, timeout_s: float | None = CONTROL_TIMEOUT_S
    ) -> bytes:
        return await self._send(path, self._admin, msgspec.json.encode(body), timeout_s)

    async def _send(
        self, path: str, headers: Mapping[str, str], body: bytes | None, timeout_s: float | None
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
        if session.closed:  # `run` is ending, and its error is the one to show.
            raise Unreachable(f"the connections to {self._url} are closed")
        try:
            async with session.request(
                method, self._url + path, data=body, headers=headers, timeout=timeout
            ) as response:
                if response.status != 200:
                    message = replies.error_message(await response.read())
                    raise replies.error_for(self.kind, response.status, message)
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unreachable(f"cannot reach {self.kind} at {self._url}: {brief(error)}") from None


class Attached(Remote):
    """A server that someone else runs.

    Two runs on one server would each load their weights over the other's, so a service reserves it.
    """

    sees_our_files = False
    reservation_lapse_s = 10.0

    def __init__(self, url: str, config: Config) -> None:
        """This blocks, since it looks the host up."""
        super().__init__(f"{socket.gethostname()}/{url.partition('://')[2]}", url, config)
        host = urlsplit(url).hostname or ""
        self.host = "" if is_this_machine(host) else host
        self._is_reserved = False

    async def _keep_up(self) -> None:
        """Renews the reservation whenever it is held, and gives it up when cancelled."""
        try:
            while True:
                await asyncio.sleep(self.reservation_lapse_s / 5)
                if self._is_reserved:
                    with suppress(EngineError):  # The worker's probes report that.
                        await self._renew()
        finally:
            try:
                if self._is_reserved:
                    await asyncio.wait_for(self._give_up(), _GIVE_UP_S)
            except (EngineError, TimeoutError):
                lapse_s = self.reservation_lapse_s
                log.info("worker %s stays reserved for up to %g s", self.name, lapse_s)

    @abstractmethod
    async def _renew(self) -> None: ...

    @abstractmethod
    async def _give_up(self) -> None: ...


class RemoteScorer(Scorer):
    """Other runs may share a teacher's server, so nothing reconfigures it."""

    def __init__(self, url: str, settings: Teacher, session: aiohttp.ClientSession) -> None:
        self._url, self._settings, self._session = url, settings, session
        self._headers = replies.headers_for(replies.key_in(settings.api_key))

    async def _call(self, path: str, body: bytes | None, timeout_s: float) -> bytes:
        method, timeout = "GET" if body is None else "POST", aiohttp.ClientTimeout(timeout_s)
        try:
            async with self._session.request(
                method, self._url + path, data=body, headers=self._headers, timeout=timeout
            ) as response:
                reply = await response.read()
        except TimeoutError:
            raise EngineError(f"it did not answer {path} within {timeout_s:g} s") from None
        except aiohttp.ClientError as error:
            raise EngineError(f"it cannot be reached: {brief(error)}") from None
        if response.status == 200:
            return reply
        hint = " (check teacher.api_key)" if response.status in (401, 403) else ""
        kind = {400: Refused, 429: QueueFull, 503: QueueFull}.get(response.status, EngineError)
        raise kind(f"it answered {response.status} to {path}: {replies.error_message(reply)}{hint}")
