"""One session with an MCP server, and whose doing it is when that breaks."""

import asyncio
import contextlib
import functools
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from http import HTTPStatus
from typing import Any, TypeVar

import httpx2
from mcp import Client, MCPError, types
from mcp.client.streamable_http import streamable_http_client

from rolloutd.errors import Unavailable, brief
from rolloutd.plugins.mcp.settings import McpSettings
from rolloutd.plugins.mcp.stdio import MESSAGE_BYTES, Exited, Launch, stdio
from rolloutd.redaction import redact
from rolloutd.system.addresses import is_loopback

_T = TypeVar("_T")

_CLOSE_S = 15
_GOODBYE_S = 5  # For a server at a URL, which ends an idle session by itself too.
_MOST_PAGES = 100
_KILLED = (128 + signal.SIGKILL, 128 + signal.SIGTERM)
# A call's own arguments may bring these about. Any other status of failure is an outage.
_MAYBE_THE_CALLS = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    HTTPStatus.INTERNAL_SERVER_ERROR,
)
# The SDK reports a reply that is no MCP, such as a proxy's page, under these codes.
_NO_REPLY = (types.CONNECTION_CLOSED, types.INVALID_REQUEST, types.PARSE_ERROR)
# Each rollout has a client of its own, and reading the certificates is slow.
_trusted = functools.cache(httpx2.create_ssl_context)


class Broken(Exception):
    """The session is over. The text can follow "the server"."""


class Down(Broken):
    """No call can have caused it."""


class Crashed(Broken):
    """The server's own process gave up, or ran out of memory."""


class Refused(Exception):
    """The server answered a request with an error."""


class Connection:
    """Its methods raise `Broken` or `Refused`, or `Unavailable` if the server's sandbox is lost.

    A task of its own holds the SDK's client, which cancels whichever task entered it.
    """

    def __init__(self, settings: McpSettings, launch: Launch | None, *, is_modern: bool) -> None:
        """Only the protocol's versions before 2026 have sessions, so use those if they work."""
        self._settings, self._launch, self._is_modern = settings, launch, is_modern
        self.has_session = launch is not None  # Whether the server can keep a state for it.
        self._status = 0  # Of the last request over HTTP.
        self._opened, self._closing = asyncio.Event(), asyncio.Event()
        self._failure: BaseException | None = None
        self._client: Client
        self._holder: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """Call `close` even if this raises."""
        self._holder = asyncio.create_task(self._hold())
        await self._within(self._settings.start_timeout_s, self._opened.wait)

    async def close(self) -> None:
        if self._holder:
            self._closing.set()
            if not self._opened.is_set():
                self._holder.cancel()
            try:
                await asyncio.wait([self._holder], timeout=_CLOSE_S if self._launch else _GOODBYE_S)
            finally:
                self._holder.cancel()

    async def tools(self, timeout_s: float) -> list[types.Tool]:
        async def all_pages() -> list[types.Tool]:
            tools, cursor = [], None
            for _ in range(_MOST_PAGES):
                page = await self._client.list_tools(cursor=cursor)
                tools += page.tools
                if not (cursor := page.next_cursor):
                    return tools
            raise Refused(f"lists over {_MOST_PAGES} pages of tools")

        return await self._within(timeout_s, all_pages)

    async def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        """The caller bounds the wait."""
        return await self._within(None, lambda: self._client.call_tool(name, arguments))

    async def _within(self, timeout_s: float | None, request: Callable[[], Awaitable[_T]]) -> _T:
        assert self._holder
        if self._holder.done():
            raise self._meaning_of(self._failure)
        reply = asyncio.ensure_future(request())
        waits: list[asyncio.Future[Any]] = [reply, self._holder]
        try:
            await asyncio.wait(waits, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
            if reply.done() and not reply.exception():
                return reply.result()
            error = reply.exception() if reply.done() else None
            if isinstance(error, MCPError) and error.code == types.CONNECTION_CLOSED:
                self._closing.set()  # The transport's own error says more.
                await asyncio.wait([self._holder], timeout=_CLOSE_S if self._launch else 0.1)
            if not (error or self._holder.done()):
                raise Broken(f"did not answer within {timeout_s:g} s")
            raise self._meaning_of(self._failure or error)
        finally:
            reply.cancel()

    def _meaning_of(self, error: BaseException | None) -> BaseException:
        status = self._status
        match error:
            case Unavailable() | Refused():
                return error
            case Exited(output=output):
                is_killed = output and output.exit_code in _KILLED and not output.out_of_memory
                return (Broken if is_killed else Crashed)(redact(str(error)))
            case httpx2.ConnectError() | httpx2.ConnectTimeout() | httpx2.ProxyError():
                return Down(f"cannot be reached ({brief(error)})")
            case MCPError(code=code) if code == types.INVALID_PARAMS or (
                status < HTTPStatus.MULTIPLE_CHOICES and code not in _NO_REPLY
            ):
                return Refused(redact(error.message))
            case MCPError() if status >= HTTPStatus.MULTIPLE_CHOICES:
                kind = Broken if status in _MAYBE_THE_CALLS else Down
                return kind(f"answered with the status {status} ({redact(error.message):.200})")
        return Broken(f"broke off ({brief(error)})" if error else "broke off")

    async def _hold(self) -> None:
        try:
            async with Client(
                stdio(self._launch) if self._launch else self._http(),
                mode="auto" if self._is_modern else "legacy",
                validate_tool_results=False,  # The model gets the result as it is.
                cache=None,
            ) as self._client:
                self._opened.set()
                await self._closing.wait()
        except Exception as error:  # noqa: BLE001 - each request raises it
            errors = list(_leaves(error))
            self._failure = next((e for e in errors if not isinstance(e, MCPError)), errors[0])

    @contextlib.asynccontextmanager
    async def _http(self) -> AsyncIterator[Any]:
        async def note(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                self._status = response.status_code
                self.has_session |= "mcp-session-id" in response.headers

        url = self._settings.url
        assert url
        async with (
            httpx2.AsyncClient(
                headers=self._settings.headers,
                timeout=httpx2.Timeout(None, connect=10),
                verify=_trusted(),
                trust_env=not is_loopback((url.host or "").strip("[]")),  # No proxy reaches that.
                event_hooks={"response": [note]},
            ) as http,
            streamable_http_client(
                str(url), http_client=http, max_sse_event_size=MESSAGE_BYTES
            ) as streams,
        ):
            yield streams


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _leaves(inner)
    else:
        yield error
