"""The endpoint's HTTP server. A key opens one rollout, for as long as its agent runs."""

import asyncio
import json
import logging
import re
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from aiohttp import web

from rolloutd.config import Config
from rolloutd.core import limits
from rolloutd.core.contexts import Endpoint
from rolloutd.inference.endpoint.apis.base import ApiCall, Json, Memory
from rolloutd.inference.endpoint.apis.chat_completions import ChatCompletions
from rolloutd.inference.endpoint.apis.messages import Messages
from rolloutd.inference.endpoint.apis.responses import Responses
from rolloutd.inference.endpoint.exchange import ChatRequest, Refusal, Reply
from rolloutd.inference.endpoint.responder import Responder
from rolloutd.sandbox.network.relay import serving
from rolloutd.serving.listening import listen

log = logging.getLogger(__name__)

KEEP_ALIVE_S = 3.0
"""A stream begins only after this long without a reply, so that a refusal keeps its status."""

_BACKLOG = 4096  # A node's programs may all start at once.
_OPTIONS: Json = {"access_log": None}
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


@dataclass
class _Rollout:
    responder: Responder
    memory: Memory = field(default_factory=Memory)

    def request_of(self, call: ApiCall) -> ChatRequest:
        return replace(call.request, role=self.responder.role_of(call.model))


_Route = Callable[[type[ApiCall], _Rollout, web.Request], Awaitable[web.StreamResponse]]


class _Connection(web.RequestHandler):
    """aiohttp's own tells nobody when it has ended."""

    def __init__(self, server: web.Server) -> None:
        super().__init__(server, loop=asyncio.get_running_loop(), **_OPTIONS)
        self.lost = asyncio.Event()

    def connection_lost(self, exc: BaseException | None) -> None:
        self.lost.set()
        super().connection_lost(exc)


class Server:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._url = ""
        self._web: web.Server | None = None
        self._rollouts: dict[str, _Rollout] = {}  # By key.
        self._routes: dict[tuple[str, str], tuple[type[ApiCall] | None, _Route]] = {
            ("POST", "chat/completions"): (ChatCompletions, _answer),
            ("POST", "messages"): (Messages, _answer),
            ("POST", "messages/count_tokens"): (Messages, _count_tokens),
            ("POST", "responses"): (Responses, _answer),
            ("GET", "models"): (None, self._list_models),
            ("GET", "models/NAME"): (None, self._get_model),
        }

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        settings = self._config.inference.endpoint
        app = web.Application(client_max_size=limits.ENDPOINT_REQUEST_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, shutdown_timeout=0.1, handler_cancellation=True, **_OPTIONS)
        with listen(settings.host, settings.port, "inference.endpoint.port") as listener:
            self._url = settings.url_at(listener.getsockname()[1])
            await runner.setup()
            self._web = runner.server
            try:
                await web.SockSite(runner, listener, backlog=_BACKLOG).start()
                log.info("the endpoint for agents is at %s", self._url)
                yield
            finally:
                await runner.cleanup()

    @asynccontextmanager
    async def also_on(self, listener: socket.socket) -> AsyncIterator[str]:
        """Serves a sandbox's own loopback too, and gives the base URL there."""
        url = "http://{}:{}/v1".format(*listener.getsockname())
        async with serving(listener, self._serve_connection):
            yield url

    async def _serve_connection(self, connection: socket.socket) -> None:
        assert self._web, "the server is not serving"
        protocol, loop = _Connection(self._web), asyncio.get_running_loop()
        transport, _ = await loop.connect_accepted_socket(lambda: protocol, connection)
        try:
            await protocol.lost.wait()
        finally:
            transport.abort()

    @contextmanager
    def opened(self, responder: Responder) -> Iterator[Endpoint]:
        key = f"sk-{secrets.token_hex(24)}"
        self._rollouts[key] = _Rollout(responder)
        try:
            yield Endpoint(base_url=f"{self._url}/v1", api_key=key)
        finally:
            del self._rollouts[key]

    async def _handle(self, http: web.Request) -> web.StreamResponse:
        # OpenAI's clients expect /v1 in the base URL, and Anthropic's add it. One URL serves both.
        path = http.path.removeprefix("/v1").removeprefix("/v1").strip("/")
        path = "models/NAME" if path.startswith("models/") else path
        api, route = self._routes.get((http.method, path), (None, None))
        # Both makers list models, and an unknown route is neither's. Errors follow the client.
        api = api or (Messages if "anthropic-version" in http.headers else ChatCompletions)
        try:
            rollout = self._rollout_of(http)
            if route is None:
                served = ", ".join(f"{method} /v1/{path}" for method, path in self._routes)
                raise Refusal(f"there is no such route; the routes are {served}", 404)
            return await route(api, rollout, http)
        except Refusal as refusal:
            headers = {"x-should-retry": "false"}
            return web.json_response(api.error(refusal), status=refusal.status, headers=headers)

    def _rollout_of(self, http: web.Request) -> _Rollout:
        bearer = http.headers.get("Authorization", "").rpartition(" ")[2]
        for key in bearer, http.headers.get("x-api-key", ""):
            if key in self._rollouts:
                return self._rollouts[key]
        raise Refusal("the API key is wrong, or its rollout has ended", 401)

    async def _list_models(self, _: object, rollout: _Rollout, __: object) -> web.Response:
        names = rollout.responder.roles or [self._config.model]
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        models = [_model(name, rollout) for name in names]
        return web.json_response({"object": "list", "data": models, **page})

    async def _get_model(self, _: object, rollout: _Rollout, http: web.Request) -> web.Response:
        rollout.responder.role_of(name := http.path.partition("models/")[2])
        return web.json_response(_model(name, rollout))


def _model(name: str, rollout: _Rollout) -> Json:
    """With the fields of both makers. A client reads the limits to know when to compact."""
    context = rollout.responder.context_limit
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "rolloutd",
        "type": "model",
        "display_name": name,
        "lifecycle": "active",
        "created_at": "1970-01-01T00:00:00Z",
        "max_input_tokens": context,
        "max_tokens": min(context, rollout.responder.token_budget),
        "max_model_len": context,  # As model servers add it to OpenAI's.
    }


async def _count_tokens(api: type[ApiCall], rollout: _Rollout, http: web.Request) -> web.Response:
    call = api(await _read_body(http), rollout.memory)
    tokens = await rollout.responder.count_tokens(rollout.request_of(call))
    return web.json_response({"input_tokens": tokens})


async def _answer(api: type[ApiCall], rollout: _Rollout, http: web.Request) -> web.StreamResponse:
    call = api(await _read_body(http), rollout.memory)
    ask = partial(
        rollout.responder.ask,
        rollout.request_of(call),
        is_retry=http.headers.get("x-stainless-retry-count", "0") != "0",
        idempotency_key=http.headers.get("Idempotency-Key"),
    )
    if not call.streams:
        return web.json_response(call.body(await ask()))
    reply = asyncio.create_task(ask())
    try:
        await asyncio.wait([reply], timeout=KEEP_ALIVE_S)
        if reply.done():
            reply.result()  # A refusal is raised here, while it can still have its own status.
        return await _stream(call, reply, http)
    finally:
        reply.cancel()


async def _stream(
    call: ApiCall, reply: asyncio.Task[list[Reply]], http: web.Request
) -> web.StreamResponse:
    """A turn is played once it is whole: only then is it known which of its text is a call."""
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    stream = web.StreamResponse(headers=headers)
    with suppress(ConnectionError):  # The client has left. It may ask for the turn again.
        await stream.prepare(http)
        await stream.write(call.opening().encode())
        while not reply.done():
            await stream.write(call.keep_alive().encode())
            await asyncio.wait([reply], timeout=KEEP_ALIVE_S)
        try:
            ending = "".join(call.events(reply.result()))
        except Refusal as refusal:
            ending = call.failure(refusal)
        await stream.write_eof(ending.encode())
    return stream


async def _read_body(http: web.Request) -> Json:
    try:
        body = json.loads(text := (await http.read()).decode())
        if _SURROGATE.search(text):  # A client that cuts a tool's output may leave half of a pair.
            body = json.loads(json.dumps(body, ensure_ascii=False).encode(errors="replace"))
    except web.HTTPRequestEntityTooLarge:
        raise Refusal(f"the body is over {limits.ENDPOINT_REQUEST_BYTES} bytes", 413) from None
    except (ValueError, RecursionError, web.RequestPayloadError) as error:
        raise Refusal(f"the body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise Refusal("the body must be a JSON object")
    return body
