"""The gRPC server, with health checks and reflection."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from rolloutd.buffer.api.grpc.handlers import add_service
from rolloutd.buffer.api.grpc.piece_servicer import PieceServicer
from rolloutd.buffer.api.grpc.servicers import BufferServicer, WorkerServicer
from rolloutd.buffer.leadership import Leadership
from rolloutd.buffer.query.past import Past
from rolloutd.buffer.replica import Replica
from rolloutd.config import Config
from rolloutd.config.services import join_address
from rolloutd.core import limits
from rolloutd.errors import SetupError, brief
from rolloutd.serving.listening import listen
from rolloutd.v1 import buffer_pb2, worker_pb2

_BUFFER_SERVICE = buffer_pb2.DESCRIPTOR.services_by_name["BufferService"]
_WORKER_SERVICE = worker_pb2.DESCRIPTOR.services_by_name["WorkerService"]
_PIECE_SERVICE = worker_pb2.DESCRIPTOR.services_by_name["PieceService"]

# Far above the limit on a request, so that its sender is told of that limit in rolloutd's words.
_MESSAGE_BYTES = 16 * limits.REQUEST_BYTES

_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Otherwise a second buffer would share the port in silence.
    ("grpc.max_receive_message_length", _MESSAGE_BYTES),
    # Clients may ping as often as they like during a long, quiet call.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_time_ms", 60_000),
)


@dataclass(frozen=True)
class GrpcServer:
    port: int
    _health: health.aio.HealthServicer
    _leadership: Leadership

    async def report_health(self) -> None:
        """Health checks pass while this process schedules the run."""
        states = health_pb2.HealthCheckResponse
        while True:
            self._leadership.changed.clear()
            state = states.SERVING if self._leadership.leading else states.NOT_SERVING
            for service in ("", _BUFFER_SERVICE.full_name):
                await self._health.set(service, state)
            await self._leadership.changed.wait()


@asynccontextmanager
async def grpc_server(
    config: Config, leadership: Leadership, replica: Replica, past: Past
) -> AsyncIterator[GrpcServer]:
    """Health checks and reflection need no token: they say nothing about the run."""
    settings, server = config.buffer, grpc.aio.server(options=_OPTIONS)
    checks = health.aio.HealthServicer()
    add_service(server, _BUFFER_SERVICE, BufferServicer(leadership, replica, past), config)
    add_service(server, _WORKER_SERVICE, WorkerServicer(leadership), config)
    add_service(server, _PIECE_SERVICE, PieceServicer(config.run, replica), config)
    await checks.set(_PIECE_SERVICE.full_name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection(
        (_BUFFER_SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME), server
    )
    listen(settings.host, settings.grpc_port, "buffer.grpc_port").close()  # gRPC would not say why.
    address = join_address(settings.host, settings.grpc_port)
    try:
        if tls := config.tls:
            pair = await asyncio.to_thread(lambda: (tls.key.read_bytes(), tls.cert.read_bytes()))
            port = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            port = server.add_insecure_port(address)
    except RuntimeError as error:
        raise SetupError(f"cannot listen on {address} (buffer.grpc_port): {brief(error)}") from None
    await server.start()
    try:
        yield GrpcServer(port, checks, leadership)
    finally:
        await server.stop(grace=1)
