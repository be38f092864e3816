"""What every HTTP request passes before a route sees it."""

import ipaddress
from urllib.parse import urlsplit

import msgspec
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rolloutd.buffer.api.rest.common import error_response
from rolloutd.config import Config
from rolloutd.core import limits
from rolloutd.errors import Error, InvalidRequest, LimitExceeded, PermissionDenied
from rolloutd.serving.access import authorize

_PROBES = ("/healthz", "/readyz")
_PAGES = ("/", "/docs", "/openapi.json")  # These say nothing about the run, and nor do the probes.
_READING_POSTS = ("/v1/groups/query",)


class Guard:
    def __init__(self, app: ASGIApp, config: Config) -> None:
        self._app = app
        self._config = config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            self._check_caller(request)
            unread = [await _json_body(request)]
        except Error as error:
            return await error_response(error)(scope, receive, send)
        except ClientDisconnect:
            return None

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        # `curl -d` names another type. That is safe to overlook, since origins are checked.
        MutableHeaders(scope=scope)["content-type"] = "application/json"
        return await self._app(scope, replay, send)

    def _check_caller(self, request: Request) -> None:
        path, headers = request.scope["path"], request.headers
        if path in _PROBES:
            return
        host, origin = headers.get("host", ""), headers.get("origin")
        if origin is not None and origin.partition("://")[2] != host:
            raise PermissionDenied("a page from another origin may not call this API")
        if self._config.token is None and not self._is_our_name(host):
            raise PermissionDenied(f"the host name {host!r:.100} is not in buffer.allowed_hosts")
        if path not in _PAGES and not path.startswith("/dashboard/"):
            writes = request.method != "GET" and path not in _READING_POSTS
            authorize(self._config, headers.get("authorization", ""), writes=writes)

    def _is_our_name(self, host: str) -> bool:
        """Any site can point its own name at this machine, and its pages then count as ours."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if "." in name and name not in self._config.buffer.allowed_hosts:
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True


async def _json_body(request: Request) -> bytes:
    body = bytearray()
    async for data in request.stream():
        body += data
        if len(body) > limits.REQUEST_BYTES:
            raise LimitExceeded(f"the request is over the limit of {limits.REQUEST_BYTES} bytes")
    try:
        msgspec.json.decode(body or b"{}")  # Stricter than FastAPI: no NaN, and no half surrogate.
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidRequest(f"the body is not JSON: {error}") from None
    return bytes(body) or b"{}"
