"""Makes a call survive a restart of the buffer, and turns gRPC's errors into ours."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import grpc

from rolloutd import errors

T = TypeVar("T")

CHANNEL_OPTIONS = (
    # Pings find a dead peer during a long, quiet call.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    # A forked child must not be handed its parent's connection.
    ("grpc.use_local_subchannel_pool", 1),
)

_RETRY_PAUSE_S = 0.1
# A call that lasted this long had reached the buffer, so its failure begins a new outage.
_CONNECTED_S = 30.0

_BY_NAME = {cls.__name__: cls for cls in errors.Error.__subclasses__()}
_BY_CODE = {cls.code: cls for cls in (errors.Unavailable, errors.Timeout)}


def call(
    attempt: Callable[[float | None], T],
    *,
    address: str,
    timeout: float | None,
    connect_timeout: float,
) -> T:
    """Runs `attempt(seconds_left)` until it gets through. Every RPC is safe to repeat."""
    began = outage_began = time.monotonic()
    while True:
        attempt_began = time.monotonic()
        try:
            return attempt(None if timeout is None else began + timeout - attempt_began)
        except grpc.RpcError as failure:
            error = _translate(failure)
        if not isinstance(error, errors.Unavailable):
            raise error
        now = time.monotonic()
        if now - attempt_began > _CONNECTED_S:
            outage_began = now
        out_of_time = timeout is not None and now + _RETRY_PAUSE_S - began >= timeout
        if out_of_time or now - outage_began >= connect_timeout:
            raise errors.Unavailable(f"the buffer at {address} is not available: {error}")
        time.sleep(_RETRY_PAUSE_S)


def _translate(failure: grpc.RpcError) -> errors.Error:
    trailers: Any = failure.trailing_metadata() or ()
    name = dict(trailers).get(errors.ERROR_TRAILER, "")
    cls = _BY_NAME.get(name) or _BY_CODE.get(failure.code(), errors.Error)
    return cls(failure.details() or failure.code().name)
