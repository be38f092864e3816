"""What a broadcast or a folder is made from: whole tensors, named as in a checkpoint."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch.distributed.tensor import DTensor

from rolloutd.core import samples
from rolloutd.core.weights_check import may_be_infinite, not_numbers
from rolloutd.errors import InvalidRequest


class Source(Protocol):
    device: torch.device  # Where the tensors are sent from.

    @property
    def outline(self) -> Mapping[str, torch.Tensor]:
        """The tensors in the order of `tensors()`. Only their shapes and dtypes count."""

    def tensors(self) -> Iterator[torch.Tensor]:
        """May make each tensor only when it is asked for."""

    def sample(self) -> dict[str, list[float]]:
        """The first values of those tensors that `core.samples` chooses."""


class GivenTensors:
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        plain = (torch.Tensor, torch.nn.Parameter)
        if not tensors or any(type(tensor) not in plain for tensor in tensors.values()):
            raise InvalidRequest(
                "tensors must map names to whole torch tensors; pass a sharded model as model="
            )
        require_numbers(non_finite(tensors))
        self.outline: Mapping[str, torch.Tensor] = dict(tensors)
        self.device = next((t.device for t in tensors.values() if t.is_cuda), torch.device("cpu"))

    def tensors(self) -> Iterator[torch.Tensor]:
        return (tensor.detach() for tensor in self.outline.values())

    def sample(self) -> dict[str, list[float]]:
        return {name: first_values(self.outline[name]) for name in sampled_names(self)}


def sampled_names(source: Source) -> list[str]:
    floats = torch.float32, torch.bfloat16, torch.float16
    return [n for n in samples.sampled_names(source.outline) if source.outline[n].dtype in floats]


def first_values(tensor: torch.Tensor) -> list[float]:
    return tensor.detach().flatten()[: samples.SAMPLE_VALUES].tolist()


def non_finite(state: Mapping[str, Any]) -> list[str]:
    """Of a sharded tensor it sees this rank's part. Finding the extremes takes no memory."""
    extremes = {}
    for name, tensor in state.items():
        is_weight = torch.is_tensor(tensor) and tensor.is_floating_point()
        if is_weight and not may_be_infinite(name, tensor.numel()):
            own = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
            if own.numel():
                extremes[name] = torch.stack(
                    (own.bfloat16() if own.itemsize == 1 else own).aminmax()
                )
    return [name for name, pair in extremes.items() if not pair.isfinite().all()]


def require_numbers(spoiled: Sequence[str]) -> None:
    if spoiled:
        raise InvalidRequest(not_numbers(spoiled))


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
