"""Makes a call survive a restart of the buffer, and turns gRPC's errors into ours."""

import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from numbers import Real
from operator import methodcaller
from typing import Any, TypeVar
from weakref import WeakSet

import grpc
from google.protobuf.message import Message

from rolloutd import errors
from rolloutd.client.requests import build
from rolloutd.core.version import VERSION, VERSION_KEY
from rolloutd.system.channels import Target, hosts_behind
from rolloutd.v1 import buffer_pb2 as pb
from rolloutd.v1.buffer_pb2_grpc import BufferServiceStub

log = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_PAUSE_S = 0.1
# A call that lasted this long had reached the buffer, so its failure begins a new outage.
_CONNECTED_S = 30.0
_WORTH_A_WARNING_S = 10.0
_LOOK_UP_EVERY_S = 60.0
_ENDED = "the client was closed, or the call cancelled"

_RESULT = methodcaller("result")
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
        for name in "PutGroups", "StageGroups":
            path = f"/rolloutd.v1.BufferService/{name}"  # Their requests come serialized.
            read = getattr(pb, f"{name}Response").FromString
            setattr(self, name, channel.unary_unary(path, response_deserializer=read))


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
        self._spread: list[_Stub] = []  # For each address, if they stand for several buffers.
        self._hosts: list[frozenset[str]] = []
        self._looked_up_at = -math.inf
        self._turns = itertools.count()
        self._patience_s = connect_timeout
        self._reconnect_timeout = reconnect_timeout

    def close(self) -> None:
        with self._opening:
            self._closed = True
            for stub in self._in_use:
                stub.channel.close()

    def _open(self, address: str, *, spread: bool = False) -> _Stub:
        """gRPC closes the channel once no call has the stub any longer."""
        with self._opening:
            if self._closed:
                raise errors.Unavailable(_ENDED)
            self._in_use.add(stub := _Stub(self._target.open(address, spread=spread)))
        return stub

    @property
    def address(self) -> str:
        return self._target.addresses[self._leader]

    def reaches_several(self) -> bool:
        """Whether calls can be spread. gRPC would not notice by itself that a name has grown."""
        if (now := time.monotonic()) > self._looked_up_at + _LOOK_UP_EVERY_S:
            self._looked_up_at, addresses = now, self._target.addresses
            hosts = list(map(hosts_behind, addresses))
            if hosts != self._hosts and (len(hosts) > 1 or len(hosts[0]) > 1):
                self._hosts = hosts
                self._spread = [self._open(address, spread=True) for address in addresses]
        return bool(self._spread)

    def call(self, method: str, request: Message | bytes, timeout: float | None) -> Any:
        def attempt(stub: BufferServiceStub, seconds_left: float | None) -> Any:
            rpc, arguments = getattr(stub, method), (request, seconds_left, self._metadata)
            # A future costs a thread.
            return _result(rpc.future(*arguments)) if CANCELLATION.get() else rpc(*arguments)

        return self._retry(attempt, timeout)

    def ask(self, method: str, timeout: float | None, /, **arguments: Any) -> Any:
        """Calls `method` with a request of these arguments, which `build` checks."""
        request = build(getattr(pb, f"{method}Request"), **arguments)
        return self.call(method, request, timeout)

    def begin(
        self, method: str, request: Message | bytes, timeout: float | None, *, spread: bool = False
    ) -> Any:
        """Starts one attempt, with no retry. Give it to `finish`, or cancel it.

        With `spread`, attempts go to the buffers in turn, but for a leader with its own address.
        """
        if self._closed:
            raise errors.Unavailable(_ENDED)
        _check_timeout(timeout)
        stub = self._stubs[self._leader]
        if spread:
            others = [one for n, one in enumerate(self._spread) if n != self._leader]
            stub = others[next(self._turns) % len(others)] if others else self._spread[0]
        rpc = getattr(stub, method)
        return getattr(rpc, "future", rpc)(request, timeout, self._metadata)  # A stream has none.

    def finish(self, begun: Any, read: Callable[[Any], Any] = _RESULT) -> Any:
        try:
            result = _result(begun, read)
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


def _result(future: Any, read: Callable[[Any], Any] = _RESULT) -> Any:
    try:
        return read((CANCELLATION.get() or Cancellation()).covering(future))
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
