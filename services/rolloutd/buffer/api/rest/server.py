"""Runs the application on uvicorn, inside the buffer's own event loop."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

import uvicorn

from rolloutd.buffer.api.rest.app import make_app
from rolloutd.buffer.leadership import Leadership
from rolloutd.config import Config
from rolloutd.model.files import ModelFiles
from rolloutd.serving.listening import listen


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals belong to the command, which stops the services in order.


@contextlib.asynccontextmanager
async def http_server(
    config: Config, leadership: Leadership, model: ModelFiles
) -> AsyncIterator[int]:
    """Serves for as long as the block runs, and gives the port."""
    options = uvicorn.Config(
        make_app(config, leadership, model),
        log_config=None,
        log_level="warning",
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=1,
        ssl_certfile=config.tls.cert if config.tls else None,
        ssl_keyfile=config.tls.key if config.tls else None,
    )
    server = _Server(options)
    with listen(config.buffer.host, config.buffer.http_port, "buffer.http_port") as socket:
        serving = asyncio.create_task(server.serve([socket]))
        try:
            yield socket.getsockname()[1]
        finally:
            server.should_exit = True
            await serving
