"""Finds the plain model inside DDP, torch.compile, activation checkpointing, FSDP2 and peft."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from rolloutd.errors import InvalidRequest

_WRAPPERS = "_orig_mod", "_checkpoint_wrapped_module"


@dataclass(frozen=True)
class Weight:
    """One tensor of the plain model. Under FSDP2, every rank must call `whole` together."""

    stored: torch.Tensor
    whole: Callable[[], torch.Tensor]


def runnable(module: Any) -> Any:
    """The module with no wrapper whose forward pass would wait for other ranks, or compile."""
    if isinstance(module, DistributedDataParallel | DataParallel):
        return runnable(module.module)
    for name in _WRAPPERS:
        if name in module._modules:
            return runnable(module._modules[name])
    return module


def plain_name(name: str) -> str:
    """A layer that is compiled or checkpointed by itself adds its wrapper to its tensors' names."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def plain_model(model: Any) -> Any:
    """The transformers model. Any peft adapters are still inside it."""
    if not isinstance(model, Module):
        raise InvalidRequest(f"model must be a torch module, not {type(model).__name__}")
    if not can_gather(model):
        raise InvalidRequest(
            "model= cannot gather FSDP1's or ZeRO-3's shards. Use FSDP2, or save the model and "
            "give path=."
        )
    inner = runnable(model)
    if "peft" in sys.modules and isinstance(inner, sys.modules["peft"].PeftModel):
        if inner.active_peft_config.is_prompt_learning:
            raise InvalidRequest("a learned prompt cannot be merged into the weights")
        inner = runnable(inner.get_base_model())
    if not hasattr(inner, "save_pretrained"):
        raise InvalidRequest(
            f"{type(inner).__name__} is no transformers model. Pass the one inside it, or give "
            "tensors= under the checkpoint's names."
        )
    return inner


def can_gather(model: Module) -> bool:
    fsdp1 = any("_fsdp_wrapped_module" in module._modules for module in model.modules())
    return not fsdp1 and not any(hasattr(parameter, "ds_id") for parameter in model.parameters())


def reshard(model: Module) -> None:
    """After a forward pass with no backward one, FSDP2's root still shows gathered copies."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def weights_of(plain: Module) -> dict[str, Weight]:
    """By their names in the model without wrappers. A tied tensor has only its first name."""
    found: dict[int, tuple[str, Weight]] = {}
    for name, weight in _walk(plain, ""):
        found.setdefault(id(weight.stored), (name, weight))
    return dict(found.values())


def _walk(module: Any, prefix: str) -> Iterator[tuple[str, Weight]]:
    module = runnable(module)
    if "modules_to_save" in module._modules:  # peft trains a copy, and leaves the original alone.
        copies = [name for name in module.active_adapters if name in module.modules_to_save]
        trained = module.modules_to_save[copies[0]] if copies else module.original_module
        yield from _walk(trained, prefix)
    elif "token_adapter" in module._modules:
        yield from _walk(module.token_adapter, prefix)
    elif _is_adapter(module):
        for name, weight in _walk(module.get_base_layer(), ""):
            yield prefix + name, Weight(weight.stored, partial(_merged, module, name))
    else:
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield prefix + name, Weight(tensor, partial(whole, tensor))
        for name, child in module._modules.items():
            if child is not None:
                yield from _walk(child, f"{prefix}{name}.")


def _is_adapter(module: Module) -> bool:
    return "base_layer" in module._modules and hasattr(module, "merge")


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Under FSDP2, every rank must call this together."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):  # Its shard may be offloaded to the CPU.
        full: torch.Tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
        return full
    return tensor


def _merged(adapter: Module, name: str) -> torch.Tensor:
    """Lets peft merge, but into copies: merging and unmerging would round the trainer's weights."""
    merging = _Merging(adapter, name)
    copies = {key: whole(own).clone() for key, own in merging.named_parameters()}
    merged: torch.Tensor = torch.func.functional_call(merging, copies)
    return merged


class _Merging(Module):
    def __init__(self, adapter: Any, name: str) -> None:
        super().__init__()
        self.adapter: Any = adapter
        self.name = name

    @torch.no_grad()
    def forward(self) -> torch.Tensor:
        layers: list[Any] = [layer for layer in self.adapter.modules() if _is_adapter(layer)]
        unmerged = [layer for layer in layers if not (layer.merged or layer.disable_adapters)]
        try:
            for layer in unmerged:
                layer.merge()
        finally:
            for layer in unmerged:
                layer.merged_adapters.clear()
        return dict(_walk(self.adapter.get_base_layer(), ""))[self.name].stored.detach()
