"""The gRPC server, with health checks and reflection."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from rolloutd.buffer.api.listening import listen
from rolloutd.buffer.api.servicers import BufferServicer, WorkerServicer
from rolloutd.buffer.leadership import Leadership
from rolloutd.config.services import Buffer, join_address
from rolloutd.errors import SetupError, brief
from rolloutd.v1 import buffer_pb2, buffer_pb2_grpc, worker_pb2_grpc

_BUFFER_SERVICE = buffer_pb2.DESCRIPTOR.services_by_name["BufferService"].full_name

_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Otherwise a second buffer would share the port in silence.
    ("grpc.max_receive_message_length", 1 << 30),  # A report holds whole rollouts.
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
            for service in ("", _BUFFER_SERVICE):
                await self._health.set(service, state)
            await self._leadership.changed.wait()


@asynccontextmanager
async def grpc_server(settings: Buffer, leadership: Leadership) -> AsyncIterator[GrpcServer]:
    server = grpc.aio.server(options=_OPTIONS)
    checks = health.aio.HealthServicer()
    buffer_pb2_grpc.add_BufferServiceServicer_to_server(BufferServicer(leadership), server)
    worker_pb2_grpc.add_WorkerServiceServicer_to_server(WorkerServicer(leadership), server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection(
        (_BUFFER_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME), server
    )
    listen(settings.host, settings.grpc_port, "grpc_port").close()  # gRPC would not say why.
    address = join_address(settings.host, settings.grpc_port)
    try:
        port = server.add_insecure_port(address)
    except RuntimeError as error:
        raise SetupError(f"cannot listen on {address} (buffer.grpc_port): {brief(error)}") from None
    await server.start()
    try:
        yield GrpcServer(port, checks, leadership)
    finally:
        await server.stop(grace=1)
