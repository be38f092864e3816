"""A torch process group between processes that were started apart. It needs torch.

torch has no public way to make one beside the default group. The members find each other only if
all name their keys in the store alike, so the prefixes here are those of torch's private helper,
which some servers call. Others import this file, and have nothing but torch for it.
"""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, TCPStore
from torch.distributed import distributed_c10d as c10d

from rolloutd.system.addresses import own_address

if TYPE_CHECKING:
    from rolloutd.v1.buffer_pb2 import Broadcast

_JOIN_TIMEOUT_S = 600
_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"


class ProcessGroup:
    def __init__(
        self, store: Any, name: str, backend: str, rank: int, world_size: int, timeout_s: float
    ) -> None:
        """Over gloo, this returns once all members have come."""
        self.name = name
        self._timeout = timedelta(seconds=timeout_s)
        place = (PrefixStore(name, store), name, rank, world_size, self._timeout)
        if backend == "gloo":
            self._group = _gloo(*place, own_address(store.host))
        else:
            self._group = _on_devices(*place, backend)

    @classmethod
    def join(
        cls, host: str, port: int, name: str, backend: str, rank: int, world_size: int
    ) -> "ProcessGroup":
        store = TCPStore(host, port, world_size, timeout=timedelta(seconds=_JOIN_TIMEOUT_S))
        return cls(store, name, backend, rank, world_size, _JOIN_TIMEOUT_S)

    @classmethod
    def stay_or_join(
        cls, current: "ProcessGroup | None", broadcast: "Broadcast", rank: int
    ) -> "ProcessGroup":
        """Gives the broadcast's group, and leaves the current one if that is another."""
        if current and current.name == broadcast.group_name:
            return current
        if current:
            current.close()
        place = (broadcast.host, broadcast.port, broadcast.group_name, broadcast.backend)
        return cls.join(*place, rank, broadcast.world_size)

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        """From rank 0 into the other ranks' tensors. Returns once that is done."""
        for work in [self._group.broadcast(tensor, 0) for tensor in tensors]:
            work.wait(self._timeout)

    def receive(
        self, specs: Iterable[tuple[str, str, Sequence[int]]], device: Any
    ) -> dict[str, torch.Tensor]:
        """Takes each tensor's name, dtype and shape."""
        tensors = {
            name: torch.empty(list(shape), dtype=getattr(torch, dtype), device=device)
            for name, dtype, shape in specs
        }
        self.broadcast(tensors.values())
        return tensors

    def close(self) -> None:
        group, self._group = self._group, None  # Dropping a gloo group closes its connections.
        if group in c10d._world.pg_map:  # Destroying the default group destroys all.
            # Destroying it would wait for members on this machine, which leave only later.
            c10d._abort_process_group(group)


def _gloo(store: Any, name: str, rank: int, size: int, timeout: timedelta, address: str) -> Any:
    """By itself gloo listens where the machine's name points, and that is often loopback."""
    gloo: Any = dist.ProcessGroupGloo
    store = PrefixStore("cpu/", PrefixStore(f"{name}/", store))
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return gloo(store, rank, size, timeout)
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=address)], timeout
    return gloo(store, rank, size, options)


def _on_devices(
    store: Any, name: str, rank: int, size: int, timeout: timedelta, backend: str
) -> Any:
    _match_servers_memory()
    default: Any = c10d._world.default_pg
    device = default.bound_device_id if default else None
    if device:  # torch would split the new group off the default one, which lacks the others.
        default.bound_device_id = None
    try:
        with _raising_on_timeouts():
            made: Any = c10d._new_process_group_helper(
                *(size, rank, [], dist.Backend(_as_servers_mean(backend)), store),
                group_name=c10d.GroupName(name),
                timeout=timeout,
            )
    finally:
        if device:
            default.bound_device_id = device
    c10d._world.pg_group_ranks[made[0]] = {member: member for member in range(size)}
    return made[0]


def _as_servers_mean(backend: str) -> str:
    """From torch 2.15, "nccl" is a new back end. It cannot meet the old one, which servers have."""
    legacy = f"{backend}-legacy"
    return legacy if dist.is_backend_available(legacy) else backend


@contextmanager
def _raising_on_timeouts() -> Iterator[None]:
    """For the NCCL groups that are made in the block. By default, torch ends the whole process."""
    before = os.environ.get(_BLOCKING_WAIT)
    os.environ[_BLOCKING_WAIT] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_BLOCKING_WAIT]
        else:
            os.environ[_BLOCKING_WAIT] = before


def _match_servers_memory() -> None:
    """NCCL's peers must agree on NCCL_CUMEM_ENABLE, which servers have at 0 unless it is given.

    NCCL reads it once, so it is too late to set in a process that has used NCCL.
    """
    if "NCCL_CUMEM_ENABLE" in os.environ:
        return
    if not dist.is_initialized():
        os.environ["NCCL_CUMEM_ENABLE"] = "0"
        return
    warnings.warn(
        "the broadcast may fail, as the servers run with NCCL_CUMEM_ENABLE=0 and this process does "
        "not. Set that variable before starting the trainer.",
        stacklevel=2,
    )
