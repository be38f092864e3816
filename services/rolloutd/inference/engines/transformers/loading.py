"""Loads the transformers engine's model, from a folder or from tensors, and its LoRA adapter."""

import gc
import json
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load
from torch.nn.functional import linear
from torch.utils.hooks import RemovableHandle
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from rolloutd.model import adapters
from rolloutd.model.files import NEEDS_TRUST, ModelFiles, own_class


def load_model(path: str, files: ModelFiles, first_weights: str) -> Any:
    """A model's own code comes only from `first_weights`, never from a folder that a call names."""
    if Path(path).is_absolute() and not Path(path).is_dir():
        raise FileNotFoundError("no such folder")
    on_gpu = torch.cuda.is_available()
    loader: Any = (
        AutoModelForImageTextToText if _sees(files, first_weights) else AutoModelForCausalLM
    )
    if files.trusts_code and (own := own_class(first_weights, "config.json", loader.__name__)):
        loader = get_class_from_dynamic_module(own, first_weights)
    try:
        model, report = loader.from_pretrained(
            path,
            dtype="auto" if on_gpu else torch.float32,
            use_safetensors=True,  # Other formats are pickles.
            trust_remote_code=False,
            output_loading_info=True,
        )
    except ValueError as error:
        if "trust_remote_code" in str(error) and not files.trusts_code:
            raise ValueError(NEEDS_TRUST) from error
        raise
    if report["missing_keys"]:  # transformers would fill them with random numbers.
        raise ValueError(f"it lacks {', '.join(sorted(report['missing_keys'])[:3])}")
    if (rows := model.get_input_embeddings().num_embeddings) != files.vocab_size:
        raise ValueError(f"its vocabulary has {rows} tokens, and the run's has {files.vocab_size}")
    if on_gpu:
        return model.to("cuda").eval()
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # It may map a file that the trainer overwrites.
    return model.eval()


def _sees(files: ModelFiles, first_weights: str) -> bool:
    """A family that has a causal class keeps it, since a trainer of text names its tensors so."""
    if files.vision.token_id is None or own_class(first_weights, "config.json", "AutoConfig"):
        return False
    return type(AutoConfig.from_pretrained(first_weights)) not in MODEL_FOR_CAUSAL_LM_MAPPING


def with_tensors(old: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """A model with these tensors, which have a checkpoint's names, and otherwise with the old ones.

    Only `from_pretrained` converts such names, as when it fuses the experts of a layer.
    """
    model, report = type(old).from_pretrained(
        None, config=old.config, state_dict=tensors, dtype=old.dtype, output_loading_info=True
    )
    if report["unexpected_keys"]:
        raise ValueError(f"the model has no tensor {min(report['unexpected_keys'])}")
    kept = old.state_dict()
    model.load_state_dict({name: kept[name] for name in report["missing_keys"]}, strict=False)
    return model.to(old.device).eval()


def attach_adapter(model: Any, path: str) -> list[RemovableHandle]:
    """Gives what takes it off again. The model's weights stay as they are, also on an error."""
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


def checksum(model: Any) -> str:
    total = 0
    for parameter in model.parameters():
        total = zlib.crc32(parameter.detach().flatten().view(torch.uint8).cpu().numpy(), total)
    return f"{total:08x}"


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
