"""A peft model's adapter, apart from its base, as the contents of the two files that hold it."""

import json
import math
from typing import Any

import safetensors.torch
import torch

from rolloutd.client.weights.unwrapping import plain_name, whole
from rolloutd.core.weights_check import WRITTEN_BY_CLIENT
from rolloutd.errors import InvalidRequest
from rolloutd.model import adapters


class Adapter:
    """The model's active adapter. One that engines cannot serve is an `InvalidRequest`."""

    def __init__(self, plain: Any) -> None:
        name = _active_adapter(plain)
        self._config = _config(plain.peft_config[name])
        self._matrices: dict[str, torch.Tensor] = {}
        targets = set()
        for key, parameter in plain.named_parameters():
            stored = plain_name(f"base_model.model.{key}").replace(f".{name}.weight", ".weight")
            if module := adapters.module_of(stored):
                self._matrices[stored] = parameter
                targets.add(module.rpartition(".")[2])
            elif parameter.requires_grad or key.endswith(f".{name}"):
                raise InvalidRequest(f"an engine's adapter cannot hold {key}. {adapters.MERGE_IT}")
        # A server may understand no pattern here, and check a list against what it can adapt.
        self._config["target_modules"] = sorted(targets)

    def files(self) -> dict[str, bytes]:
        """By name. Under FSDP2, every rank must call this together."""
        tensors = {key: whole(own).cpu().contiguous() for key, own in self._matrices.items()}
        return {
            adapters.CONFIG_FILE: json.dumps(self._config, indent=2, default=sorted).encode(),
            adapters.WEIGHTS_FILE: safetensors.torch.save(tensors, WRITTEN_BY_CLIENT),
        }


def as_tensors(files: dict[str, bytes]) -> dict[str, torch.Tensor]:
    """For a broadcast."""
    return {
        name: torch.frombuffer(bytearray(content), dtype=torch.uint8)
        for name, content in files.items()
    }


def _active_adapter(plain: Any) -> str:
    layers = [module for module in plain.modules() if hasattr(module, "lora_A")]
    if not layers:
        raise InvalidRequest("inference.lora is set, so the model must have a peft LoRA adapter")
    if any(layer.merged or layer.disable_adapters for layer in layers):
        raise InvalidRequest("the model's adapter is merged or disabled")
    if len(active := layers[0].active_adapters) != 1:
        raise InvalidRequest(f"engines serve one adapter, and the model has {len(active)} active")
    return str(active[0])


def _config(peft_config: Any) -> dict[str, Any]:
    config: dict[str, Any] = peft_config.to_dict()
    if config.get("use_rslora"):  # It divides by the root of the rank, and engines by the rank.
        config |= {"use_rslora": False, "lora_alpha": config["lora_alpha"] * math.sqrt(config["r"])}
    if fault := adapters.config_fault(config):
        raise InvalidRequest(fault)
    return config
