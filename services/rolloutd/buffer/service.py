"""Puts the buffer service together."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from rolloutd.buffer.api.grpc.grpc_server import grpc_server
from rolloutd.buffer.api.rest.app import http_server
from rolloutd.buffer.datasets.catalog import Datasets
from rolloutd.buffer.folders import check_writable
from rolloutd.buffer.inputs import Inputs
from rolloutd.buffer.leadership import Leadership
from rolloutd.buffer.query.past import Past
from rolloutd.buffer.replica import Replica
from rolloutd.buffer.store.connection import connect
from rolloutd.buffer.store.embedded import embedded_redis
from rolloutd.buffer.store.store import Store
from rolloutd.config import Config
from rolloutd.history.readers import Readers
from rolloutd.model.files import ModelFiles
from rolloutd.plugins.pool import open_plugins
from rolloutd.serving import access
from rolloutd.system.aio import run_together

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BufferService:
    grpc_address: str
    http_address: str
    rows: int  # In all of the datasets.
    _parts: Sequence[Callable[[], Coroutine[Any, Any, None]]]

    async def run(self) -> None:
        """Schedules the run, or stands by, until cancelled."""
        await run_together(*(part() for part in self._parts))


@asynccontextmanager
async def open_buffer(config: Config, model: ModelFiles) -> AsyncIterator[BufferService]:
    """Checks the folders and datasets, connects to Redis and opens the ports."""
    config = config.for_context(model.context_length)
    access.check_settings(config, config.buffer.host, "buffer.host")
    await asyncio.to_thread(check_writable, config)
    datasets = await asyncio.to_thread(Datasets, config, model)
    async with AsyncExitStack() as stack:
        parts = []
        if config.redis_url:
            url = config.redis_url.get_secret_value()
        else:
            embedded = embedded_redis(config.state_dir, config.redis_memory_gb)
            url, supervisor = await stack.enter_async_context(embedded)
            parts.append(supervisor)
        database = await stack.enter_async_context(connect(url, config.run))
        filters = await stack.enter_async_context(
            open_plugins(config, only_filters=True, on_outage=None)
        )
        store = Store(database, config)
        inputs = await stack.enter_async_context(aclosing(Inputs(datasets, filters)))
        leadership = Leadership(config, store, inputs)
        replica = Replica(store, inputs.preparer)
        readers = Readers(config.history_location, config.history)
        stack.push_async_callback(readers.aclose)
        past = Past(readers, lambda limit_s: leadership.current_run.historian.catch_up(limit_s))
        grpc = await stack.enter_async_context(grpc_server(config, leadership, replica, past))
        http_port = await stack.enter_async_context(http_server(config, leadership, past, model))

        grpc_address, http_address = map(config.buffer.local_address, (grpc.port, http_port))
        scheme = "https" if config.tls else "http"
        log.info("gRPC on %s, HTTP on %s://%s", grpc_address, scheme, http_address)
        rows = sum(len(source.files) for source in datasets.sources.values())
        yield BufferService(
            grpc_address, http_address, rows, [*parts, grpc.report_health, leadership.run]
        )
