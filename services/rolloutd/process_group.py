"""A torch process group between processes that were started apart. It needs torch."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, TCPStore
from torch.distributed import distributed_c10d as c10d

_JOIN_TIMEOUT_S = 600


class ProcessGroup:
    """torch has no public way to make one beside the default group.

    Its members find each other only if all name their keys in the store alike, so this goes through
    the same private function as SGLang does.
    """

    def __init__(
        self, store: Any, name: str, backend: str, rank: int, world_size: int, timeout_s: float
    ) -> None:
        self.name = name
        self._timeout = timedelta(seconds=timeout_s)
        default: Any = c10d._world.default_pg
        device = default.bound_device_id if default else None
        if device:  # torch would split the new group off the default one, which lacks the others.
            default.bound_device_id = None
        try:
            made: Any = c10d._new_process_group_helper(
                *(world_size, rank, [], dist.Backend(backend), PrefixStore(name, store)),
                group_name=c10d.GroupName(name),
                timeout=self._timeout,
            )
        finally:
            if device:
                default.bound_device_id = device
        self._group = made[0]
        c10d._world.pg_group_ranks[self._group] = {member: member for member in range(world_size)}

    @classmethod
    def join(
        cls, host: str, port: int, name: str, backend: str, rank: int, world_size: int
    ) -> "ProcessGroup":
        store = TCPStore(host, port, world_size, timeout=timedelta(seconds=_JOIN_TIMEOUT_S))
        return cls(store, name, backend, rank, world_size, _JOIN_TIMEOUT_S)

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
        if self._group in c10d._world.pg_map:  # Destroying the default group destroys all.
            dist.destroy_process_group(self._group)
