"""The simulated server's routes, and who may call them.

Unlike SGLang, it takes exactly one prompt in a request, as token ids, and pauses only in the mode
`abort`. It scores no sequence from its first token, so the check of new weights cannot compare its
logprobs with a trainer's.
"""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Literal

from aiohttp import web

from rolloutd.config.services import join_address
from rolloutd.errors import SetupError
from rolloutd.simulator import admin, distributed, generate, lora
from rolloutd.simulator.state import State, json_response

Route = Callable[[State, web.Request], Awaitable[web.StreamResponse]]
Access = Literal["anyone", "api key", "admin key if set", "admin key"]

_ROUTES: list[tuple[str, str, Access, Route]] = [
    ("POST", "/generate", "api key", generate.generate),
    ("POST", "/v1/detokenize", "api key", generate.detokenize),
    ("POST", "/open_session", "api key", admin.open_session),
    ("POST", "/close_session", "api key", admin.close_session),
    ("POST", "/abort_request", "admin key if set", generate.abort_request),
    ("*", "/flush_cache", "admin key if set", admin.flush_cache),
    ("POST", "/pause_generation", "admin key", admin.pause_generation),
    ("POST", "/continue_generation", "admin key", admin.continue_generation),
    ("POST", "/update_weights_from_disk", "admin key", admin.update_weights_from_disk),
    ("POST", "/update_weight_version", "admin key", admin.update_weight_version),
    ("POST", "/weights_checker", "admin key if set", admin.weights_checker),
    ("POST", "/release_memory_occupation", "admin key", admin.release_memory),
    ("POST", "/resume_memory_occupation", "admin key", admin.resume_memory),
    ("POST", "/init_weights_update_group", "admin key", distributed.init_group),
    ("POST", "/destroy_weights_update_group", "admin key", distributed.destroy_group),
    ("POST", "/begin_weight_update", "admin key", distributed.begin_update),
    ("POST", "/update_weights_from_distributed", "admin key", distributed.receive),
    ("POST", "/end_weight_update", "admin key", distributed.end_update),
    ("POST", "/load_lora_adapter", "admin key", lora.load_adapter),
    ("POST", "/unload_lora_adapter", "admin key", lora.unload_adapter),
    ("GET", "/v1/models", "api key", lora.models),
    ("GET", "/health", "anyone", admin.health),
    ("GET", "/health_generate", "anyone", admin.health),
    ("GET", "/ready", "anyone", admin.ready),
    ("GET", "/model_info", "api key", admin.model_info),
    ("GET", "/server_info", "api key", admin.server_info),
    ("GET", "/v1/loads", "api key", admin.loads),
    ("PUT", "/simulator/faults", "admin key if set", admin.set_faults),
    ("GET", "/simulator/stats", "api key", admin.stats),
]


@asynccontextmanager
async def serve(state: State, host: str = "127.0.0.1", port: int = 0) -> AsyncIterator[str]:
    """Serves for as long as the block runs, and gives the URL."""
    app = web.Application(client_max_size=1 << 28)
    for method, path, access, route in _ROUTES:
        app.router.add_route(method, path, _guarded(state, access, route))
    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,
        keepalive_timeout=state.settings.keep_alive_s,
        shutdown_timeout=0.01,
    )
    await runner.setup()
    clock = asyncio.create_task(state.engine.run())
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=4096).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise SetupError(f"cannot listen on {join_address(host, port)}: {cause}") from None
        yield f"http://{join_address(host, runner.addresses[0][1])}"
    finally:
        clock.cancel()
        await runner.cleanup()


def _guarded(
    state: State, access: Access, route: Route
) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
    settings = state.settings
    key = {
        "anyone": None,
        "api key": settings.api_key,
        "admin key if set": settings.admin_api_key or settings.api_key,
        "admin key": settings.admin_api_key,
    }[access]

    async def handle(request: web.Request) -> web.StreamResponse:
        if access == "admin key" and not key:
            return json_response({"error": "This endpoint requires an admin API key."}, 403)
        if key and request.headers.get("Authorization") != f"Bearer {key}":
            return json_response({"error": "Unauthorized"}, 401)
        try:
            if state.journal is not None and request.method == "POST":
                state.journal.append((request.path, json.loads(await request.read() or "{}")))
            return await route(state, request)
        except (json.JSONDecodeError, KeyError) as error:
            return json_response({"object": "error", "message": f"bad body: {error}"}, 400)

    return handle
