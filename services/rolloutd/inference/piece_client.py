"""Writes and reads tokens through any buffer process."""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import grpc

from rolloutd.core.payloads import piece_names, read_stored
from rolloutd.system.channels import Target
from rolloutd.v1 import worker_pb2 as pb
from rolloutd.v1.worker_pb2_grpc import PieceServiceStub

log = logging.getLogger(__name__)

CALL_BYTES = 4 << 20
_RETRY_S, _SHUNNED_S = 0.2, 30
_WRITE_TIMEOUT_S = 120  # A write may wait for a silent replica of Redis, which Redis drops in 60 s.
_READ_TIMEOUT_S, _SLOWEST_BYTES_PER_S = 10, 1e6  # The service hears no orders during a read.
_FAILURES_WORTH_A_WARNING = 25


class PieceClient:
    """Calls go to the replicas in turn, then to the leader, and last to any that just failed.

    A call is repeated until it works. The buffer's `stall_timeout_s` bounds what waits for it.
    """

    def __init__(self, target: Target, run: str) -> None:
        self.leader = ""  # Its address, once that is known.
        self._target, self._run = target, run
        self._stubs: dict[str, Any] = {}
        self._failed_at: dict[str, float] = {}
        self._order = random.sample(target.addresses, len(target.addresses))

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for address in self._order:
                channel = await stack.enter_async_context(
                    self._target.open_async(address, spread=True)
                )
                self._stubs[address] = PieceServiceStub(channel)
            yield

    async def write(self, groups: Iterable[tuple[str, Mapping[str, bytes]]]) -> None:
        """Takes keys, each with pieces by name. They are stored in this order."""
        request, size = pb.WritePiecesRequest(run=self._run), 0
        for key, named in groups:
            group = None
            for name, data in named.items():
                if size > CALL_BYTES:
                    await self._call("WritePieces", request, _WRITE_TIMEOUT_S)
                    request, size, group = pb.WritePiecesRequest(run=self._run), 0, None
                group = request.groups.add(key=key) if group is None else group
                group.names.append(name)
                group.data.append(data)
                size += len(data)
        if request.groups:
            await self._call("WritePieces", request, _WRITE_TIMEOUT_S)

    async def read(self, assignments: Sequence[pb.Assignment]) -> Iterator[list[list[bytes]]]:
        """For each assignment: the pieces of its prompt, and of each rollout."""
        pieces: list[bytes] = []
        request, size = pb.ReadPiecesRequest(run=self._run), 0
        for assignment in assignments:
            for stored in filter(lambda one: one.name, (assignment.prompt, *assignment.rollouts)):
                if size and size + stored.size > CALL_BYTES:
                    pieces += await self._read(request, size)
                    request, size = pb.ReadPiecesRequest(run=self._run), 0
                request.groups.add(key=assignment.key, names=piece_names(stored.name, stored.more))
                size += stored.size
        if request.groups:
            pieces += await self._read(request, size)
        pieces.reverse()
        return (
            [
                [pieces.pop() for _ in range(stored.more + 1 if stored.name else 0)]
                for stored in (assignment.prompt, *assignment.rollouts)
            ]
            for assignment in assignments
        )

    async def _read(self, request: pb.ReadPiecesRequest, size: int) -> list[bytes]:
        timeout_s = _READ_TIMEOUT_S + size / _SLOWEST_BYTES_PER_S
        reply = await self._call("ReadPieces", request, timeout_s)
        if not all(pieces := reply.data[:]):  # After a failover, a standby may read an old primary.
            pieces = (await self._call("ReadPieces", request, timeout_s, only=self.leader)).data[:]
        return list(pieces)

    def _rank(self, address: str) -> tuple[bool, bool]:
        shunned_until = self._failed_at.get(address, -_SHUNNED_S) + _SHUNNED_S
        return time.monotonic() < shunned_until, address == self.leader

    async def _call(self, method: str, request: Any, timeout_s: float, only: str = "") -> Any:
        failures = 0
        while True:
            for address in [only] if only and not failures else sorted(self._order, key=self._rank):
                self._order.remove(address)
                self._order.append(address)
                call = getattr(self._stubs[address], method)
                try:
                    return await call(request, metadata=self._target.metadata, timeout=timeout_s)
                except grpc.aio.AioRpcError as error:
                    self._failed_at[address] = time.monotonic()
                    trouble = f"{address}: {error.details() or error.code().name}"
            if (failures := failures + 1) == _FAILURES_WORTH_A_WARNING:
                log.warning("no buffer stores or serves tokens; still trying (%s)", trouble)
            await asyncio.sleep(_RETRY_S)


def fill_in(assignment: pb.Assignment, pieces: list[list[bytes]]) -> None:
    """Gives an assignment's group its prompt and its rollouts, from what `read` gave for it."""
    group, stored = assignment.group, (assignment.prompt, *assignment.rollouts)
    if [sum(map(len, own)) for own in pieces] != [one.size for one in stored]:
        raise ValueError("Redis has lost some of its tokens")
    group.MergeFromString(b"".join(pieces[0]))
    for rollout, one, own in zip(group.rollouts, assignment.rollouts, pieces[1:], strict=True):
        if own:
            status = rollout.status
            rollout.MergeFrom(read_stored(own, one.delta_size))
            rollout.status = status
