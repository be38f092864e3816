"""The trainer's end of a broadcast of weights."""

import contextlib
import secrets
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta

from torch._C._distributed_c10d import TCPStore

from rolloutd.client.connection import Connection
from rolloutd.client.weights.sources import Source, split
from rolloutd.core import limits
from rolloutd.errors import InvalidRequest, WeightsRejected, brief
from rolloutd.system.addresses import host_of, is_loopback, own_address
from rolloutd.system.process_group import ProcessGroup
from rolloutd.v1 import buffer_pb2 as pb

BUCKET_BYTES = 256 << 20  # What a worker must find room for, beside its weights.

_TIMEOUT_S = 600
_WORKERS_TIMEOUT_S = 30  # After a restart of the buffer, they need a moment to come back.


class Broadcaster:
    """Keeps its process group for as long as the workers stay the same."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._members = pb.Broadcast()  # With no address and no buckets.
        self._host: str | None = None
        self._version = ""  # Of the last broadcast over the group.
        self._stores: list[TCPStore] = []  # Once there is a group, only the one that it uses.
        self._group: ProcessGroup | None = None

    def update(
        self,
        model_step: int,
        source: Source,
        logprobs: Sequence[float],
        host: str | None,
        timeout: float | None,
    ) -> pb.WeightsResult:
        runs, sample = split(source, BUCKET_BYTES), source.sample()
        buckets = [_bucket(source, run, sample) for run in runs]

        def describe() -> pb.BroadcastWeightsRequest:
            status = self._status(timeout)
            if status.weights_version != self._version:
                self.close()  # Another client may have drawn the workers into its own group.
            self._prepare([worker for worker in status.workers if worker.instance], source, host)
            first, *others = (pb.Address(host=s.host, port=s.port) for s in self._stores)
            broadcast = pb.Broadcast(host=first.host, port=first.port, buckets=buckets)
            broadcast.MergeFrom(self._members)
            return pb.BroadcastWeightsRequest(
                model_step=model_step,
                broadcast=broadcast,
                check_logprobs=logprobs,
                other_addresses=others,
            )

        def read(messages: Iterator[pb.BroadcastWeightsResponse]) -> pb.WeightsResult:
            address = next(messages).address
            try:
                self._send(source, runs, address, timeout or _TIMEOUT_S)
                result = next(messages).weights
            except BaseException:
                self.close()  # The workers may be anywhere in the sequence.
                raise
            self._version = result.weights_version
            if result.failed_workers:
                self.close()  # One of them may have stopped in the middle of the sequence.
            return result

        return self._connection.stream("BroadcastWeights", describe, read, timeout)

    def close(self) -> None:
        group, self._group, self._stores, self._members = self._group, None, [], pb.Broadcast()
        if group:
            group.close()

    def _status(self, timeout: float | None) -> pb.GetStatusResponse:
        """Waits for one with a worker that is up."""
        deadline = time.monotonic() + min(timeout or _WORKERS_TIMEOUT_S, _WORKERS_TIMEOUT_S)
        while True:
            request = pb.GetStatusRequest()
            status: pb.GetStatusResponse = self._connection.call("GetStatus", request, timeout)
            if any(worker.instance for worker in status.workers):
                return status
            if time.monotonic() > deadline:
                raise WeightsRejected("no worker is up to receive the tensors")
            time.sleep(0.2)

    def _prepare(
        self, workers: Sequence[pb.WorkerStatus], source: Source, host: str | None
    ) -> None:
        members = group_of(sorted((w.instance, w.ranks) for w in workers), source.device.type)
        had = (dict(self._members.first_ranks), self._members.backend, self._host)
        if self._group and had == (dict(members.first_ranks), members.backend, host):
            return
        self.close()
        hosts = [host] if host else _own_addresses(self._connection.address, workers)
        self._host, self._stores = host, [open_store(own, members.world_size) for own in hosts]
        self._members = members

    def _send(
        self, source: Source, runs: list[list[str]], address: pb.Address, timeout_s: float
    ) -> None:
        members, place = self._members, (address.host, address.port)
        self._stores = [store for store in self._stores if (store.host, store.port) == place]
        try:
            self._group = self._group or ProcessGroup(
                *(self._stores[0], members.group_name, members.backend),
                *(0, members.world_size, timeout_s),
            )
            tensors = source.tensors()
            for run in runs:
                self._group.broadcast([next(tensors).to(source.device).contiguous() for _ in run])
        except RuntimeError as error:
            advice = (
                "Repeat the call: workers that got part of it serve nothing until they have whole "
                "weights again."
                if self._group
                else f"If the workers cannot reach {address.host}, give another address as host=."
            )
            raise WeightsRejected(f"the broadcast broke off ({brief(error)}). {advice}") from error


def group_of(receivers: Iterable[tuple[str, int]], device_type: str) -> pb.Broadcast:
    """A new group, with the sender as rank 0. Takes each receiver's name and number of ranks."""
    name, backend = f"rolloutd-{secrets.token_hex(4)}", "nccl" if device_type == "cuda" else "gloo"
    group = pb.Broadcast(group_name=name, backend=backend, world_size=1)
    for receiver, ranks in receivers:
        group.first_ranks[receiver] = group.world_size
        group.world_size += ranks
    return group


def _own_addresses(buffer_address: str, workers: Sequence[pb.WorkerStatus]) -> list[str]:
    """Where the workers may reach this machine. Loopback comes last, as it serves the fewest."""
    found: dict[str, None] = {}
    for peer in dict.fromkeys([host_of(buffer_address), *(w.host for w in workers if w.host)]):
        with contextlib.suppress(OSError):  # Another address may do.
            found[own_address(peer)] = None
    if not found:
        raise InvalidRequest("this machine has no route to the workers; give its address as host=")
    return sorted(found, key=is_loopback)[: limits.BROADCAST_ADDRESSES]


def open_store(host: str, world_size: int) -> TCPStore:
    """On a socket of our own, since torch's would listen on every interface."""
    try:
        family = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][0]
        listening = socket.create_server((host, 0), family=family)
    except OSError as error:
        raise InvalidRequest(
            f"cannot listen on {host} for the workers: {error.strerror}; give another host="
        ) from None
    return TCPStore(
        *(host, listening.getsockname()[1], world_size, True, timedelta(seconds=_TIMEOUT_S)),
        wait_for_workers=False,
        master_listen_fd=listening.detach(),
    )


def _bucket(source: Source, names: list[str], sample: dict[str, list[float]]) -> pb.Bucket:
    bucket = pb.Bucket()
    for name in names:
        tensor = source.outline[name]
        dtype = str(tensor.dtype).removeprefix("torch.")
        bucket.tensors.add(name=name, dtype=dtype, shape=tensor.shape, sample=sample.get(name))
    return bucket
