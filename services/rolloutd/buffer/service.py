"""Puts the buffer service together."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from rolloutd.buffer.api.grpc_server import GrpcServer, grpc_server
from rolloutd.buffer.api.http_server import http_server
from rolloutd.buffer.leadership import Leadership
from rolloutd.buffer.prompts.source import PromptSource
from rolloutd.buffer.store.connection import connect
from rolloutd.buffer.store.embedded import embedded_redis
from rolloutd.buffer.store.store import Store
from rolloutd.config import Config
from rolloutd.model_files import ModelFiles
from rolloutd.tasks import run_together

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BufferService:
    grpc_address: str
    http_address: str
    _leadership: Leadership
    _grpc: GrpcServer

    async def run(self) -> None:
        """Schedules the run, or stands by, until cancelled."""
        await run_together(self._grpc.report_health(), self._leadership.run())


@asynccontextmanager
async def open_buffer(config: Config, model: ModelFiles) -> AsyncIterator[BufferService]:
    """Checks the datasets, connects to Redis and opens the ports."""
    sources = {t.name: await asyncio.to_thread(PromptSource, t, model) for t in config.tasks}
    async with AsyncExitStack() as stack:
        if config.redis_url:
            url = config.redis_url.get_secret_value()
        else:
            url = await stack.enter_async_context(embedded_redis(config.state_dir))
        redis = await stack.enter_async_context(connect(url))
        leadership = Leadership(config, Store(redis, config), sources)
        grpc = await stack.enter_async_context(grpc_server(config.buffer, leadership))
        http_port = await stack.enter_async_context(http_server(config.buffer, leadership))

        grpc_address, http_address = map(config.buffer.local_address, (grpc.port, http_port))
        log.info("gRPC on %s, HTTP on http://%s", grpc_address, http_address)
        if config.buffer.host not in ("127.0.0.1", "::1", "localhost"):
            log.warning("anyone who can reach %s controls this run", config.buffer.host)
        yield BufferService(grpc_address, http_address, leadership, grpc)
