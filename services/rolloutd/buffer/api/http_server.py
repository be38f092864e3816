"""The HTTP server: probes, and the status as JSON."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from rolloutd.buffer.api.listening import listen
from rolloutd.buffer.leadership import Leadership
from rolloutd.buffer.status import describe_run
from rolloutd.client.results import RunStatus, from_wire
from rolloutd.config import Config
from rolloutd.errors import Unavailable


def _app(leadership: Leadership) -> FastAPI:
    app = FastAPI(title="rolloutd", version=version("rolloutd"), redoc_url=None)

    @app.exception_handler(Unavailable)
    async def unavailable(_: Request, error: Unavailable) -> JSONResponse:
        return JSONResponse({"error": {"type": "Unavailable", "message": str(error)}}, 503)

    @app.get("/healthz")
    async def healthz() -> dict[str, str]:
        """The process is alive, though it may be standing by."""
        return {"status": "alive"}

    @app.get("/readyz")
    async def readyz() -> dict[str, str]:
        """This process schedules the run. Otherwise 503, with the reason."""
        return {"status": "ready", "run": leadership.term.scheduler.ledger.config.run}

    @app.get("/v1/status")
    async def status() -> RunStatus:
        """The run as it is now, and what the next batch waits for."""
        described: RunStatus = from_wire(describe_run(leadership.term.scheduler))
        return described

    return app


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals belong to the command, which stops the services in order.


@contextlib.asynccontextmanager
async def http_server(config: Config, leadership: Leadership) -> AsyncIterator[int]:
    """Serves for as long as the block runs, and gives the port."""
    settings, tls = config.buffer, config.tls
    options = uvicorn.Config(
        _app(leadership),
        log_config=None,
        log_level="warning",
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=1,
        ssl_certfile=tls.cert if tls else None,
        ssl_keyfile=tls.key if tls else None,
    )
    server = _Server(options)
    with listen(settings.host, settings.http_port, "http_port") as socket:
        serving = asyncio.create_task(server.serve([socket]))
        try:
            yield socket.getsockname()[1]
        finally:
            server.should_exit = True
            await serving
