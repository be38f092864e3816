"""The checks that need no engine. Each gives what it saw, or raises."""

import asyncio
import contextlib
import socket
from typing import Any

import grpc

from rolloutd.buffer.store.connection import connect, store_errors, survives_restart
from rolloutd.buffer.store.embedded import server_program
from rolloutd.config import Config
from rolloutd.doctor.findings import Failed
from rolloutd.inference.buffer_stream import target_of
from rolloutd.serving.listening import listen
from rolloutd.v1.buffer_pb2 import GetStatusRequest, GetStatusResponse
from rolloutd.v1.buffer_pb2_grpc import BufferServiceStub

_STATUS_TIMEOUT_S = 3


async def check_redis(config: Config) -> str:
    if not config.redis_url:
        return f"the buffer will run its own, with {await server_program()}"
    async with connect(config.redis_url.get_secret_value(), config.run) as database:
        with store_errors():
            primaries = await database.primaries()
            found = {shard: await server.info() for shard, server in primaries.items()}
    return "; ".join(_describe_redis(shard, info) for shard, info in sorted(found.items()))


def _describe_redis(shard: str, info: dict[str, Any]) -> str:
    if info.get("role") != "master":
        raise Failed("it is a replica, which takes no writes", "Point redis_url at the primary.")
    if not survives_restart(info):
        raise Failed(
            f"{shard or 'it'} has appendonly off and no replica, so its restart would lose the run",
            "Start it with --appendonly yes.",
        )
    limit = f"maxmemory {info['maxmemory_human']}" if info.get("maxmemory") else "no maxmemory"
    kept = "appendonly" if info.get("aof_enabled") else "replicated"
    return f"{shard} version {info['redis_version']}, {kept}, noeviction, {limit}".lstrip()


async def check_ports(config: Config) -> str:
    """With `inference.buffer_address`, the buffer's ports are on another machine."""
    buffer, inference = config.buffer, config.inference
    wanted = {"inference.http_port": (inference.host, inference.http_port)}
    if not inference.buffer_address:
        wanted["buffer.grpc_port"] = buffer.host, buffer.grpc_port
        wanted["buffer.http_port"] = buffer.host, buffer.http_port
    free = []
    with contextlib.ExitStack() as stack:
        for setting, (host, port) in wanted.items():
            if port:
                stack.enter_context(await asyncio.to_thread(listen, host, port, setting))
                free.append(str(port))
    return f"free: {', '.join(free)}" if free else "the config fixes none on this machine"


async def run_using_engines(config: Config) -> str:
    """The name of a run whose buffer says that it uses this machine's engines, or nothing."""
    target = target_of(config, config.inference_target)
    attached = tuple(f"/{url.partition('://')[2]}" for url in config.inference.urls)
    here = (f"{socket.gethostname()}:", f"{socket.gethostname()}/transformers")
    for address in target.addresses:
        async with target.open_async(address) as channel:
            try:
                status: GetStatusResponse = await BufferServiceStub(channel).GetStatus(
                    GetStatusRequest(), timeout=_STATUS_TIMEOUT_S, metadata=target.metadata
                )
            except grpc.aio.AioRpcError:
                continue  # No run is there. An attached server has a reservation to tell, too.
        names = [worker.name for worker in status.workers]
        if any(name.endswith(attached) if attached else name.startswith(here) for name in names):
            return status.run
    return ""
