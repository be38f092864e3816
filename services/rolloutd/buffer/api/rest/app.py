"""The HTTP server: the routes, the probes, the metrics and the dashboard."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, generate_latest
from starlette.exceptions import HTTPException

from rolloutd.buffer.api.metrics import BufferMetrics
from rolloutd.buffer.api.rest import (
    batch_routes,
    checkpoint_routes,
    group_routes,
    history_routes,
    one_group_routes,
    prompt_routes,
    run_routes,
)
from rolloutd.buffer.api.rest.common import ERROR_RESPONSES, RunIfAny, error_response
from rolloutd.buffer.api.rest.guard import Guard
from rolloutd.buffer.leadership import Leadership
from rolloutd.buffer.query.past import Past
from rolloutd.config import Config
from rolloutd.config.loading import describe_problem
from rolloutd.core.version import VERSION
from rolloutd.errors import Error, InvalidRequest, NotFound
from rolloutd.model.files import ModelFiles
from rolloutd.serving.listening import listen

_OF_A_RUN = (run_routes, batch_routes, group_routes, prompt_routes, checkpoint_routes)
_OF_A_HISTORY = (one_group_routes, history_routes)
_DASHBOARD = Path(__file__).parents[1] / "dashboard"
# Even if model output ever reached the page as markup, no script in it would run.
_PAGE_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals belong to the command, which stops the services in order.

    async def stop(self, serving: asyncio.Task[None]) -> None:
        """uvicorn's own way takes a fifth of a second, even if it has nobody to wait for."""
        self.should_exit = True
        if self.started:
            for listener in self.servers:
                listener.close()
            await asyncio.sleep(0)  # A connection that was just accepted is not yet listed.
            if not (self.server_state.connections or self.server_state.tasks) and serving.cancel():
                await asyncio.wait([serving])
                return
        await serving


@contextlib.asynccontextmanager
async def http_server(
    config: Config, leadership: Leadership | None, past: Past, model: ModelFiles | None
) -> AsyncIterator[int]:
    """Serves in the running event loop for as long as the block runs, and gives the port.

    With no `leadership`, it serves only the history.
    """
    options = uvicorn.Config(
        _make_app(config, leadership, past, model),
        log_config=None,
        log_level="warning",
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=1,
        ssl_certfile=config.tls.cert if config.tls else None,
        ssl_keyfile=config.tls.key if config.tls else None,
    )
    server = _Server(options)
    setting = "buffer.http_port" if leadership else "--port"
    with listen(config.buffer.host, config.buffer.http_port, setting) as socket:
        serving = asyncio.create_task(server.serve([socket]))
        try:
            yield socket.getsockname()[1]
        finally:
            await server.stop(serving)


def _make_app(
    config: Config, leadership: Leadership | None, past: Past, model: ModelFiles | None
) -> FastAPI:
    routers = [routes.router for routes in (*(_OF_A_RUN if leadership else ()), *_OF_A_HISTORY)]
    tags = dict.fromkeys(tag for router in routers for tag in router.tags)
    app = FastAPIOffline(
        title="rolloutd",
        version=VERSION,
        redoc_url=None,
        static_url="/dashboard/swagger",
        responses=ERROR_RESPONSES,
        openapi_tags=[{"name": tag} for tag in tags],
    )
    app.state.leadership, app.state.past, app.state.model = leadership, past, model
    app.add_middleware(Guard, config=config)
    app.add_exception_handler(Error, _refusal)
    app.add_exception_handler(HTTPException, _refusal)
    app.add_exception_handler(RequestValidationError, _refusal)
    # The guard checks the token. This only lets /docs offer a field for it.
    bearer = [Depends(HTTPBearer(auto_error=False))] if config.token else []

    @app.get("/", include_in_schema=False)
    async def dashboard() -> FileResponse:
        headers = {"Content-Security-Policy": _PAGE_POLICY}
        return FileResponse(_DASHBOARD / "index.html", headers=headers)

    @app.get("/healthz")
    async def healthz() -> dict[str, str]:
        """The process is alive, though it may be standing by."""
        return {"status": "alive"}

    @app.get("/readyz")
    async def readyz(_: RunIfAny) -> dict[str, str]:
        """This process schedules the run. Otherwise 503, with the reason."""
        return {"status": "ready"}

    @app.get("/metrics", response_class=Response, dependencies=bearer)
    async def metrics() -> Response:
        """Prometheus metrics."""
        text = generate_latest(BufferMetrics(leadership)) if leadership else b""
        text += generate_latest(REGISTRY)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    # These come last, since FastAPI builds a router's models when a request first passes it.
    for router in routers:
        app.include_router(router, prefix="/v1", dependencies=bearer)
    app.mount("/dashboard", StaticFiles(directory=_DASHBOARD))
    return app


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, Error):
        return error_response(error)
    if isinstance(error, HTTPException):
        kind = NotFound if error.status_code == 404 else InvalidRequest
        message = f"{request.method} {request.url.path}: {error.detail}; see /docs"
        response = error_response(kind(message), error.status_code)
        response.headers.update(error.headers or {})
        return response
    problems = error.errors()[:5] if isinstance(error, RequestValidationError) else []
    return error_response(InvalidRequest("; ".join(map(describe_problem, problems))))
