"""Makes a call survive a restart of the buffer, and turns gRPC's errors into ours."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from numbers import Real
from typing import Any, TypeVar
from weakref import WeakSet

import grpc
from google.protobuf.message import Message

from rolloutd import errors
from rolloutd.core.version import VERSION, VERSION_KEY
from rolloutd.system.channels import Target
from rolloutd.v1.buffer_pb2 import PutGroupsResponse
from rolloutd.v1.buffer_pb2_grpc import BufferServiceStub

log = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_PAUSE_S = 0.1
# A call that lasted this long had reached the buffer, so its failure begins a new outage.
_CONNECTED_S = 30.0
_WORTH_A_WARNING_S = 10.0
_ENDED = "the client was closed, or the call cancelled"

_BY_NAME = {cls.__name__: cls for cls in errors.Error.__subclasses__()}
_BY_CODE = {cls.code: cls for cls in (errors.Unavailable, errors.Timeout, errors.LimitExceeded)}
_BY_CODE[grpc.StatusCode.CANCELLED] = errors.Unavailable  # As a server that stops ends its calls.


class Cancellation:
    """Lets another thread end the calls that this one makes."""

    def __init__(self) -> None:
        self.is_set = False
        self._rpc: Any = None

    def covering(self, rpc: Any) -> Any:
        self._rpc = rpc
        if self.is_set:
            rpc.cancel()
        return rpc

    def set(self) -> None:
        self.is_set = True
        if self._rpc is not None:
            self._rpc.cancel()


CANCELLATION: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)


class _Stub(BufferServiceStub):
    def __init__(self, channel: grpc.Channel) -> None:
        super().__init__(channel)  # type: ignore[call-arg]
        self.channel = channel
        self.PutGroups = channel.unary_unary(  # Its requests come serialized.
            "/rolloutd.v1.BufferService/PutGroups",
            response_deserializer=PutGroupsResponse.FromString,
        )


class Connection:
    """Every RPC is safe to repeat, so a call tries each address in turn until one serves it."""

    def __init__(self, target: Target, connect_timeout: float, reconnect_timeout: float) -> None:
        self._target = target
        self._metadata = (*target.metadata, (VERSION_KEY, VERSION))
        self._closed = False
        self._in_use: WeakSet[_Stub] = WeakSet()
        self._opening = threading.Lock()
        self._stubs = [self._open(address) for address in target.addresses]
        self._leader = 0
        self._patience_s = connect_timeout
        self._reconnect_timeout = reconnect_timeout

    def close(self) -> None:
        with self._opening:
            self._closed = True
            for stub in self._in_use:
                stub.channel.close()

    def _open(self, address: str) -> _Stub:
        """gRPC closes the channel once no call has the stub any longer."""
        with self._opening:
            if self._closed:
                raise errors.Unavailable(_ENDED)
            self._in_use.add(stub := _Stub(self._target.open(address)))
        return stub

    @property
    def address(self) -> str:
        return self._target.addresses[self._leader]

    def call(self, method: str, request: Message | bytes, timeout: float | None) -> Any:
        def attempt(stub: BufferServiceStub, seconds_left: float | None) -> Any:
            rpc, arguments = getattr(stub, method), (request, seconds_left, self._metadata)
            # A future costs a thread.
            return _result(rpc.future(*arguments)) if CANCELLATION.get() else rpc(*arguments)

        return self._retry(attempt, timeout)

    def begin(self, method: str, request: bytes, timeout: float | None) -> Any:
        """Starts one attempt, with no retry. Give it to `finish`, or cancel it."""
        if self._closed:
            raise errors.Unavailable(_ENDED)
        _check_timeout(timeout)
        rpc = getattr(self._stubs[self._leader], method)
        return rpc.future(request, timeout, self._metadata)

    def finish(self, begun: Any) -> Any:
        try:
            result = _result(begun)
        except grpc.RpcError as failure:
            raise _translate(failure) from None
        self._patience_s = self._reconnect_timeout
        return result

    def stream(
        self,
        method: str,
        request: Message | Callable[[], Message],
        read: Callable[[Iterator[Any]], T],
        timeout: float | None,
    ) -> T:
        """A retry reads from the start again, with a new request if that is a function."""

        def attempt(stub: BufferServiceStub, seconds_left: float | None) -> T:
            sent = request if isinstance(request, Message) else request()
            messages = getattr(stub, method)(sent, seconds_left, self._metadata)
            if cancellation := CANCELLATION.get():
                cancellation.covering(messages)
            try:
                return read(self._heard(messages))
            finally:
                messages.cancel()  # On Ctrl-C, the buffer must learn that this caller has left.

        return self._retry(attempt, timeout)

    def _heard(self, messages: Iterator[Any]) -> Iterator[Any]:
        for message in messages:
            self._patience_s = self._reconnect_timeout
            yield message

    def _retry(
        self, attempt: Callable[[BufferServiceStub, float | None], T], timeout: float | None
    ) -> T:
        _check_timeout(timeout)
        began = outage_began = time.monotonic()
        index, causes, warned = self._leader, {}, False
        cancellation = CANCELLATION.get() or Cancellation()
        while not (self._closed or cancellation.is_set):
            attempt_began = time.monotonic()
            left = None if timeout is None else began + timeout - attempt_began
            try:
                result = attempt(self._stubs[index], left)
            except grpc.RpcError as failure:
                error = _translate(failure)
            else:
                self._leader, self._patience_s = index, self._reconnect_timeout
                return result
            if not isinstance(error, errors.Unavailable):
                raise error
            causes[index] = (
                f"the buffer at {self._target.addresses[index]} is not available: {error}"
            )
            # The address may stand for several buffers, and a new channel may reach the leader.
            self._stubs[index] = self._open(self._target.addresses[index])
            index, now = (index + 1) % len(self._stubs), time.monotonic()
            if now - attempt_began > _CONNECTED_S:
                outage_began = now
            out_of_time = timeout is not None and now + _RETRY_PAUSE_S - began >= timeout
            if out_of_time or now - outage_began >= self._patience_s:
                raise errors.Unavailable("; ".join(causes.values()))
            if now - outage_began > _WORTH_A_WARNING_S and not warned:
                log.warning(
                    "%s; trying for up to %g s", "; ".join(causes.values()), self._patience_s
                )
                warned = True
            time.sleep(_RETRY_PAUSE_S / len(self._stubs))
        raise errors.Unavailable(_ENDED)


def _check_timeout(timeout: object) -> None:
    if not isinstance(timeout, Real | None):
        raise errors.InvalidRequest(f"timeout must be a number of seconds, not {timeout!r:.60}")


def _result(future: Any) -> Any:
    try:
        return (CANCELLATION.get() or Cancellation()).covering(future).result()
    except grpc.FutureCancelledError:
        raise errors.Unavailable(_ENDED) from None
    finally:
        future.cancel()


def _translate(failure: grpc.RpcError) -> errors.Error:
    trailers: Any = failure.trailing_metadata() or ()
    name = dict(trailers).get(errors.ERROR_TRAILER, "")
    cls = _BY_NAME.get(name) or _BY_CODE.get(failure.code(), errors.Error)
    error = cls(failure.details() or failure.code().name)
    if isinstance(error, errors.DatasetExhausted):
        error.undelivered_prompts = int(dict(trailers).get(errors.UNDELIVERED_TRAILER, 0))
    return error
