"""A server that a judge or a frozen role posts JSON to.

No message shows the secrets of its URL or its proxy's.
"""

import contextlib
import json
import urllib.request
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any

import aiohttp
from pydantic import HttpUrl

from rolloutd.config.secrets import without_secrets
from rolloutd.plugins.judges.base import ServerBusy, ServerFailed
from rolloutd.redaction import redact
from rolloutd.system.addresses import is_loopback

_CHAT = "/chat/completions"
_BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


class Server:
    def __init__(self, url: HttpUrl, headers: Mapping[str, str]) -> None:
        self._url, self._headers, self._proxy = str(url), headers, _proxy_for(url)
        self._shown: str = without_secrets(self._url)
        if self._proxy:
            self._shown += f" through the proxy {without_secrets(self._proxy)}"

    def __str__(self) -> str:
        return self._shown

    async def post(self, body: Mapping[str, Any]) -> Any:
        """Gives the reply's JSON. Raises BadResult, or one of its kinds for a server."""
        unbounded = aiohttp.ClientTimeout()  # The caller's `timeout_s` bounds the whole call.
        try:
            async with aiohttp.request(
                "POST",
                self._url,
                json=body,
                headers=self._headers,
                proxy=self._proxy,
                timeout=unbounded,
            ) as reply:
                text = await reply.text(errors="replace")
        except aiohttp.ClientError as error:  # The error's text may hold the URL's secrets.
            cause = f"cannot reach {self}: {type(error).__name__}"
            if isinstance(error, aiohttp.ClientConnectorError):
                raise ServerBusy(cause) from None
            raise ServerFailed(cause) from None
        if reply.status != HTTPStatus.OK:
            cause = f"got {reply.status} from {self}: {redact(text):.200}"
            asked = reply.headers.get("Retry-After", "")
            if asked or reply.status in _BUSY:
                raise ServerBusy(cause, _seconds(asked))
            is_refusal = reply.status < HTTPStatus.INTERNAL_SERVER_ERROR
            raise ServerFailed(cause, reply.status if is_refusal else None)
        try:
            return json.loads(text)
        except json.JSONDecodeError:
            raise ServerFailed(f"got no JSON from {self}: {redact(text):.200}") from None


def chat_server(url: HttpUrl, api_key: str | None, headers: Mapping[str, str]) -> Server:
    """`url` is the base URL of a chat-completions server, or that route itself."""
    base, mark, query = str(url).partition("?")
    route = HttpUrl(base.rstrip("/").removesuffix(_CHAT) + _CHAT + mark + query)
    key = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    return Server(route, {**key, **headers})


def _seconds(retry_after: str) -> float:
    """The header holds seconds or a date. Anything else gives 0."""
    with contextlib.suppress(ValueError):
        return max(0, float(retry_after))
    with contextlib.suppress(ValueError, TypeError):  # A TypeError is a date with no time zone.
        return max(0, (parsedate_to_datetime(retry_after) - datetime.now(UTC)).total_seconds())
    return 0


def _proxy_for(url: HttpUrl) -> str | None:
    """By `http_proxy`, `https_proxy` and `no_proxy`. No proxy can reach this host's loopback.

    aiohttp's `trust_env` would also read ~/.netrc, and then refuse an Authorization header.
    """
    host = (url.host or "").strip("[]")
    if is_loopback(host) or urllib.request.proxy_bypass(f"{host}:{url.port}"):
        return None
    proxy = urllib.request.getproxies().get(url.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
