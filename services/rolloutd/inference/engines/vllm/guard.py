"""Runs inside the server, as its `--middleware`. vLLM asks for its key only on the OpenAI routes.

The others can replace the weights, and loopback does not keep out a program on the same machine.
"""

import os
import secrets

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

_OPEN = ("/health", "/version", "/metrics")


class Guard:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in _OPEN:
            given = Headers(scope=scope).get("Authorization", "").encode()
            if not secrets.compare_digest(given, self._expected):
                app = JSONResponse({"error": "Unauthorized"}, 401)
        await app(scope, receive, send)
