"""The trainer's end of a broadcast of weights. It needs torch."""

import secrets
import socket
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import TCPStore

from rolloutd.client.results import WorkerStatus
from rolloutd.errors import InvalidRequest
from rolloutd.process_group import ProcessGroup
from rolloutd.v1 import buffer_pb2 as pb

BUCKET_BYTES = 256 << 20  # What a worker must find room for, beside its weights.


class Sender:
    """Keeps its process group for as long as the workers stay the same."""

    def __init__(self) -> None:
        self._place = pb.Broadcast()
        self._store: Any = None
        self._group: ProcessGroup | None = None

    def describe(
        self, tensors: Mapping[str, torch.Tensor], workers: Sequence[WorkerStatus], host: str
    ) -> pb.Broadcast:
        if not tensors or any(
            type(t) not in (torch.Tensor, torch.nn.Parameter) for t in tensors.values()
        ):
            raise InvalidRequest(
                "tensors must map names to whole torch tensors; gather sharded ones first"
            )
        first_ranks, world_size = {}, 1
        for worker in sorted(workers, key=lambda worker: worker.instance):
            first_ranks[worker.instance], world_size = world_size, world_size + worker.ranks
        backend = "nccl" if any(tensor.is_cuda for tensor in tensors.values()) else "gloo"
        if (dict(self._place.first_ranks), self._place.backend, self._place.host) != (
            first_ranks,
            backend,
            host,
        ):
            self.close()
            self._place = pb.Broadcast(
                group_name=f"rolloutd-{secrets.token_hex(4)}",
                host=host,
                port=self._listen(host, world_size),
                backend=backend,
                world_size=world_size,
                first_ranks=first_ranks,
            )
        described = pb.Broadcast(buckets=_buckets(tensors))
        described.MergeFrom(self._place)
        return described

    def send(
        self, tensors: Mapping[str, torch.Tensor], broadcast: pb.Broadcast, timeout_s: float
    ) -> None:
        place = self._place
        device = next((tensor.device for tensor in tensors.values() if tensor.is_cuda), "cpu")
        try:
            if self._group is None:
                self._group = ProcessGroup(
                    self._store, place.group_name, place.backend, 0, place.world_size, timeout_s
                )
            for bucket in broadcast.buckets:
                own = (tensors[spec.name].detach() for spec in bucket.tensors)
                self._group.broadcast([tensor.to(device).contiguous() for tensor in own])
        except BaseException:
            self.close()  # The workers may be anywhere in the sequence.
            raise

    def close(self) -> None:
        group, self._group, self._store, self._place = self._group, None, None, pb.Broadcast()
        if group:
            group.close()

    def _listen(self, host: str, world_size: int) -> int:
        """On a socket of our own, since torch's would listen on every interface."""
        try:
            family = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][0]
            listening = socket.create_server((host, 0), family=family)
        except OSError as error:
            raise InvalidRequest(
                f"cannot listen on {host} for the workers: {error.strerror}"
            ) from None
        port: int = listening.getsockname()[1]
        self._store = TCPStore(
            *(host, port, world_size, True, timedelta(seconds=600)),
            wait_for_workers=False,
            master_listen_fd=listening.detach(),
        )
        return port


def own_address(buffer_address: str) -> str:
    """The address from which this machine reaches the buffer. No packet is sent."""
    host, _, port = buffer_address.rpartition(":")
    try:
        family, kind, _, _, peer = socket.getaddrinfo(
            host.strip("[]"), port, type=socket.SOCK_DGRAM
        )[0]
        with socket.socket(family, kind) as probe:
            probe.connect(peer)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise InvalidRequest(f"cannot tell this machine's address ({error}); give `host`") from None


def _buckets(tensors: Mapping[str, torch.Tensor]) -> Iterator[pb.Bucket]:
    bucket, size = pb.Bucket(), 0
    for name, tensor in tensors.items():
        if bucket.tensors and size + tensor.nbytes > BUCKET_BYTES:
            yield bucket
            bucket, size = pb.Bucket(), 0
        bucket.tensors.add(
            name=name, dtype=str(tensor.dtype).removeprefix("torch."), shape=tensor.shape
        )
        size += tensor.nbytes
    yield bucket
