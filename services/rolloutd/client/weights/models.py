"""The trainer's model as a source of tensors under its checkpoint's names.

Under FSDP2, rank 0 does all the talking to the buffer. The other ranks follow it: before each step
that needs them, it tells them which.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from rolloutd.client.weights import first_rank
from rolloutd.client.weights.adapters import Adapter
from rolloutd.client.weights.sources import first_values, non_finite, require_numbers, sampled_names
from rolloutd.client.weights.unwrapping import plain_model, reshard, runnable, weights_of
from rolloutd.errors import InvalidRequest, brief
from rolloutd.model.scores import score

T = TypeVar("T")

_LAYER = re.compile(r"(?<=\d)\..*")


class ModelWeights:
    def __init__(self, model: Any) -> None:
        self.plain = plain_model(model)
        self._model = runnable(model)
        reshard(self._model)
        self._weights = weights_of(self.plain)
        stored = [weight.stored for weight in self._weights.values()]
        sharded = [tensor for tensor in stored if isinstance(tensor, DTensor)]
        self.is_sharded = bool(sharded)
        self.device = stored[0].device
        if sharded and sharded[0].device_mesh.device_type != self.device.type:  # It is offloaded.
            kind = sharded[0].device_mesh.device_type
            self.device = torch.device(kind, torch.accelerator.current_device_index())

    @cached_property
    def outline(self) -> Mapping[str, torch.Tensor]:
        return {name: tensor for _, outline in self._parts for name, tensor in outline.items()}

    def tensors(self) -> Iterator[torch.Tensor]:
        for index, (_, outline) in enumerate(self._parts):
            converted = self._converted(index)
            yield from (converted[name] for name in outline)

    def sample(self) -> dict[str, list[float]]:
        wanted = set(sampled_names(self))
        sample: dict[str, list[float]] = {}
        for index, (_, outline) in enumerate(self._parts):
            if names := wanted.intersection(outline):
                converted = self._converted(index)
                sample |= {name: first_values(converted[name]) for name in names}
        return sample

    def check_numbers(self) -> None:
        """Raises `InvalidRequest` for a NaN or an infinity. Each rank looks at its own shards."""
        require_numbers(self._together("_find_non_finite"))

    def adapter(self) -> dict[str, bytes]:
        """The files of the model's LoRA adapter, by name."""
        Adapter(self.plain)  # A refusal must come before the other ranks begin to gather.
        files: dict[str, bytes] = self._together("_gather_adapter")
        return files

    def score(self, ids: Sequence[int]) -> list[float]:
        try:
            logprobs: list[float] = self._together("_score", list(ids))
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
            raise InvalidRequest(
                f"the model's forward pass failed ({brief(error)}). To send it with no comparison, "
                "set inference.weights_check.tolerance to null."
            ) from error
        return logprobs

    def on_first_rank(self, work: Callable[[], T]) -> T:
        """Every rank of a sharded model gets the result of rank 0's `work`, or its error."""
        if not self.is_sharded:
            return work()
        return first_rank.on_first_rank(work, self.device, lambda order: self._take(*order))

    def _together(self, step: str, *arguments: object) -> Any:
        """Has every rank call the method of this name."""
        if self.is_sharded:
            first_rank.share((step, *arguments), self.device)
        return self._take(step, *arguments)

    def _take(self, step: str, *arguments: object) -> Any:
        return getattr(self, step)(*arguments)

    def _converted(self, index: int) -> dict[str, torch.Tensor]:
        return dict(revert_weight_conversion(self.plain, self._together("_gather", index)))

    def _find_non_finite(self) -> list[str]:
        names = non_finite(self.plain.state_dict())
        if not self.is_sharded:
            return names
        by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, names)
        return sorted({name for found in by_rank for name in found})

    def _gather(self, index: int) -> dict[str, torch.Tensor]:
        return {name: self._weights[name].whole() for name in self._parts[index][0]}

    def _gather_adapter(self) -> dict[str, bytes]:
        return Adapter(self.plain).files()

    def _score(self, ids: list[int]) -> list[float]:
        try:
            return score(self._model, ids, self.device)
        finally:
            reshard(self._model)

    @cached_property
    def _parts(self) -> list[tuple[list[str], dict[str, torch.Tensor]]]:
        """Parts that convert alone: the model's names, and an outline of what they become.

        Most tensors are a part each. Those that the checkpoint joins go by layers.
        """
        empty = {
            name: torch.empty(weight.stored.shape, dtype=weight.stored.dtype, device="meta")
            for name, weight in self._weights.items()
        }

        def outline(*names: str) -> dict[str, torch.Tensor]:
            return dict(revert_weight_conversion(self.plain, {name: empty[name] for name in names}))

        shapes = {name: tensor.shape for name, tensor in outline(*empty).items()}
        parts, joined = [], defaultdict[str, list[str]](list)
        for name in empty:
            alone = {}
            with contextlib.suppress(RuntimeError, ValueError, LookupError):  # It lacks its peers.
                alone = outline(name)
            if alone and all(shapes.get(key) == tensor.shape for key, tensor in alone.items()):
                parts.append(([name], alone))
            else:
                joined[_LAYER.sub("", name) if _LAYER.search(name) else ""].append(name)
        return parts + [(names, outline(*names)) for names in joined.values()]
