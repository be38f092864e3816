"""The inference service's HTTP port: `/healthz`, `/readyz` and `/metrics`."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from rolloutd.config import Config
from rolloutd.config.services import join_address
from rolloutd.errors import Unauthenticated
from rolloutd.serving import access
from rolloutd.serving.listening import listen

log = logging.getLogger(__name__)


@asynccontextmanager
async def serve_probes(config: Config, is_ready: Callable[[], bool]) -> AsyncIterator[None]:
    host, port = config.inference.host, config.inference.http_port
    if port is None:
        yield
        return

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="alive\n")

    async def readyz(_: web.Request) -> web.Response:
        if is_ready():
            return web.Response(text="ready\n")
        return web.Response(text="no worker is up, or the buffer is out of reach\n", status=503)

    async def metrics(request: web.Request) -> web.Response:
        try:
            access.authorize(config, request.headers.get("Authorization", ""), writes=False)
        except Unauthenticated as error:
            return web.Response(text=f"{error}\n", status=401)
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    access.check_settings(config, host, "inference.host")
    app = web.Application()
    app.add_routes([web.get(f"/{route.__name__}", route) for route in (healthz, readyz, metrics)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    with listen(host, port, "inference.http_port") as socket:
        await runner.setup()
        try:
            await web.SockSite(runner, socket, ssl_context=access.server_tls(config)).start()
            log.info("probes and metrics on %s", join_address(host, socket.getsockname()[1]))
            yield
        finally:
            await runner.cleanup()
