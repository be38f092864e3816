"""What a broadcast or a folder is made from: whole tensors, named as in a checkpoint."""

from collections.abc import Iterator, Mapping
from typing import Protocol

import torch

from rolloutd.errors import InvalidRequest


class Source(Protocol):
    device: torch.device  # Where the tensors are sent from.

    @property
    def outline(self) -> Mapping[str, torch.Tensor]:
        """The tensors in the order of `tensors()`. Only their shapes and dtypes count."""

    def tensors(self) -> Iterator[torch.Tensor]:
        """May make each tensor only when it is asked for."""


class GivenTensors:
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        plain = (torch.Tensor, torch.nn.Parameter)
        if not tensors or any(type(tensor) not in plain for tensor in tensors.values()):
            raise InvalidRequest(
                "tensors must map names to whole torch tensors; pass a sharded model as model="
            )
        self.outline: Mapping[str, torch.Tensor] = dict(tensors)
        self.device = next((t.device for t in tensors.values() if t.is_cuda), torch.device("cpu"))

    def tensors(self) -> Iterator[torch.Tensor]:
        return (tensor.detach() for tensor in self.outline.values())


def split(source: Source, most_bytes: int) -> list[list[str]]:
    """The names, in runs of at most so many bytes. A larger tensor is a run of its own."""
    runs: list[list[str]] = [[]]
    size = 0
    for name, tensor in source.outline.items():
        if runs[-1] and size + tensor.nbytes > most_bytes:
            runs.append([])
            size = 0
        runs[-1].append(name)
        size += tensor.nbytes
    return runs
