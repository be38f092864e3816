"""The trainer's processes, and what they do together. Every rank must make the same calls."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from rolloutd.client.weights.first_rank import on_first_rank

T = TypeVar("T")

_TIMEOUT = timedelta(hours=4)  # The others wait while the first rank has the model evaluated.


@dataclass(frozen=True)
class Ranks:
    rank: int
    world: int
    device: torch.device

    def first(self, work: Callable[[], T]) -> T:
        """Only the first rank does the work. All get its result, or fail with it."""
        return on_first_rank(work, torch.device("cpu"))

    def sums(self, values: Mapping[str, torch.Tensor]) -> dict[str, float]:
        stacked = torch.stack(list(values.values()))
        dist.all_reduce(stacked)
        return dict(zip(values, stacked.tolist(), strict=True))

    def wait_for_all(self) -> None:
        self.largest(0)  # torch's barrier would take GPU memory.

    def largest(self, value: int) -> int:
        dist.all_reduce(found := torch.tensor(value), dist.ReduceOp.MAX)
        return int(found)


@contextmanager
def join_ranks(meeting: Path | None = None, *, alone: bool = False) -> Iterator[Ranks]:
    """The ranks find each other through the file `meeting`, or else by torchrun's variables.

    `alone` gives one rank on the CPU, whatever the environment says.
    """
    rank, world = (0, 1) if alone else (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    device, backend = torch.device("cpu"), "gloo"
    if not alone and torch.cuda.is_available():
        os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")  # A broadcast needs the servers' value.
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        backend = "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(device)
    store = None
    if meeting or world == 1:
        store = dist.FileStore(str(meeting), world) if meeting else dist.HashStore()  # type: ignore[attr-defined]
    # gloo has no authentication, so ranks on one machine listen only on loopback.
    if on_loopback := store is not None and "GLOO_SOCKET_IFNAME" not in os.environ:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=_TIMEOUT)
    if on_loopback:
        del os.environ["GLOO_SOCKET_IFNAME"]  # A broadcast may have to reach other machines.
    try:
        yield Ranks(rank, world, device)
    finally:
        dist.destroy_process_group()
