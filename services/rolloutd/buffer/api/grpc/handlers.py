"""Makes gRPC handlers of plain methods, so that every call is checked and fails in one way."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError

from rolloutd.buffer.api.grpc.group_stream import on_the_wire
from rolloutd.config import Config
from rolloutd.core import limits
from rolloutd.core.version import VERSION_KEY, check_client
from rolloutd.errors import (
    ERROR_TRAILER,
    UNDELIVERED_TRAILER,
    DatasetExhausted,
    Error,
    InvalidRequest,
    LimitExceeded,
    public_name,
)
from rolloutd.serving.access import authorize
from rolloutd.system.addresses import host_of

Context = grpc.aio.ServicerContext[Any, Any]

seconds_left: ContextVar[float] = ContextVar("seconds_left")
"""The time until the deadline of the unary call that is being served."""

_READS = {"GetStatus", "QueryGroups", "Search", "ListPrompts", "ListEvaluations"}
_MAX_DETAILS = 2_000  # Details travel escaped in a header, and clients limit headers to 8 KiB.


def add_service(
    server: grpc.aio.Server, service: ServiceDescriptor, servicer: object, config: Config
) -> None:
    """A method that streams yields `Streamed`, so that stored bytes need no parsing."""
    handlers = {m.name: _handler(m, getattr(servicer, m.name), config) for m in service.methods}
    generic = grpc.method_handlers_generic_handler(service.full_name, handlers)
    server.add_generic_rpc_handlers([generic])


def _handler(
    method: MethodDescriptor, serve: Callable[..., Any], config: Config
) -> "grpc.RpcMethodHandler[Any, Any]":
    request_class = message_factory.GetMessageClass(method.input_type)

    @asynccontextmanager
    async def guarded(context: Context) -> AsyncIterator[None]:
        try:
            metadata: Any = context.invocation_metadata() or ()
            headers = dict(metadata)
            authorize(config, headers.get("authorization", ""), writes=method.name not in _READS)
            check_client(headers.get(VERSION_KEY))
            yield
        except Error as error:
            details = str(error).encode(errors="replace")[:_MAX_DETAILS].decode(errors="ignore")
            trailers = [(ERROR_TRAILER, public_name(error))]
            if isinstance(error, DatasetExhausted):
                trailers.append((UNDELIVERED_TRAILER, str(error.undelivered_prompts)))
            await context.abort(error.code, details, tuple(trailers))

    async def receive(context: Context) -> Any:
        data = await context.read()
        if not isinstance(data, bytes):
            raise InvalidRequest("the call has no request")
        if len(data) > limits.REQUEST_BYTES:
            raise LimitExceeded(
                f"the request has {len(data)} bytes; the limit is {limits.REQUEST_BYTES}"
            )
        try:
            return request_class.FromString(data)
        except DecodeError:
            raise InvalidRequest(f"the request is no {method.input_type.name}") from None

    # Every method is registered as taking a stream, so that its request is read only after the
    # token is checked. A client sends one request in the same way as a stream of one.
    async def unary(_: object, context: Context) -> bytes:
        async with guarded(context):
            seconds_left.set(context.time_remaining() or math.inf)
            response: bytes = (await serve(await receive(context))).SerializeToString()
        return response

    async def streaming(_: object, context: Context) -> None:
        async with guarded(context), aclosing(serve(await receive(context))) as items:
            async for item in items:
                for message in on_the_wire(item):
                    await context.write(message)

    async def two_way(_: object, context: Context) -> None:
        async def requests() -> AsyncIterator[Any]:
            while isinstance(data := await context.read(), bytes):
                yield request_class.FromString(data)

        peer_host = host_of(unquote(context.peer()).partition(":")[2])  # As in `ipv4:HOST:PORT`.
        async with guarded(context):
            await serve(requests(), lambda sent: context.write(sent.SerializeToString()), peer_host)

    if method.server_streaming:
        return grpc.stream_stream_rpc_method_handler(
            two_way if method.client_streaming else streaming
        )
    return grpc.stream_unary_rpc_method_handler(unary)
