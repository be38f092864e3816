"""A LoRA adapter over the transformers engine's model. The model's own weights stay as they are."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load
from torch.nn.functional import linear
from torch.utils.hooks import RemovableHandle

from rolloutd.model import adapters


def attach_adapter(model: Any, path: str) -> list[RemovableHandle]:
    """Gives what takes it off again. An error leaves the model as it was."""
    config = json.loads(Path(path, adapters.CONFIG_FILE).read_bytes())
    tensors = load(Path(path, adapters.WEIGHTS_FILE).read_bytes())  # Unmapped: it may be deleted.
    scale, hooks = config["lora_alpha"] / config["r"], {}
    for name in set(map(adapters.module_of, tensors)):
        if name is None or not isinstance(module := model.get_submodule(name), torch.nn.Linear):
            raise ValueError("it holds more than the matrices of linear modules")
        down, up = (tensors[own].to(module.weight) for own in adapters.tensor_names(name))
        hooks[module] = partial(_add_update, down, scale * up)
    return [module.register_forward_hook(hook) for module, hook in hooks.items()]


def _add_update(
    down: torch.Tensor, up: torch.Tensor, _: Any, inputs: tuple[torch.Tensor], output: torch.Tensor
) -> torch.Tensor:
    return output + linear(linear(inputs[0], down), up)
