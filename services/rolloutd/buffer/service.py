"""Puts the buffer service together."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from rolloutd import access
from rolloutd.buffer.api.grpc_server import grpc_server
from rolloutd.buffer.leadership import Inputs, Leadership
from rolloutd.buffer.prompts.source import PromptSource
from rolloutd.buffer.rest.server import http_server
from rolloutd.buffer.store.connection import connect
from rolloutd.buffer.store.embedded import embedded_redis
from rolloutd.buffer.store.store import Store
from rolloutd.config import Config
from rolloutd.fingerprint import fingerprint
from rolloutd.model_files import ModelFiles
from rolloutd.plugins.pool import open_plugins
from rolloutd.tasks import run_together

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BufferService:
    grpc_address: str
    http_address: str
    _parts: Sequence[Callable[[], Coroutine[Any, Any, None]]]

    async def run(self) -> None:
        """Schedules the run, or stands by, until cancelled."""
        await run_together(*(part() for part in self._parts))


@asynccontextmanager
async def open_buffer(config: Config, model: ModelFiles) -> AsyncIterator[BufferService]:
    """Checks the datasets, connects to Redis and opens the ports."""
    access.check_settings(config, config.buffer.host, "buffer.host")
    sources = {
        t.name: await asyncio.to_thread(PromptSource, t, model) for t in config.tasks if t.dataset
    }
    fingerprints = await asyncio.to_thread(fingerprint, config, model)
    for name, source in sources.items():
        fingerprints[name] |= source.fingerprint()
    async with AsyncExitStack() as stack:
        parts = []
        if config.redis_url:
            url = config.redis_url.get_secret_value()
        else:
            url, supervisor = await stack.enter_async_context(embedded_redis(config.state_dir))
            parts.append(supervisor)
        redis = await stack.enter_async_context(connect(url))
        filters = await stack.enter_async_context(open_plugins(config, only_filters=True))
        inputs = Inputs(model, sources, fingerprints, filters)
        leadership = Leadership(config, Store(redis, config), inputs)
        grpc = await stack.enter_async_context(grpc_server(config, leadership))
        http_port = await stack.enter_async_context(http_server(config, leadership, model))

        grpc_address, http_address = map(config.buffer.local_address, (grpc.port, http_port))
        scheme = "https" if config.tls else "http"
        log.info("gRPC on %s, HTTP on %s://%s", grpc_address, scheme, http_address)
        yield BufferService(
            grpc_address, http_address, [*parts, grpc.report_health, leadership.run]
        )
