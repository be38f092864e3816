"""Whether an adapter fits the run's model, and would be served as peft computes it.

SGLang accepts an adapter with tensors that it has no place for. It then skips them, or dies at the
first request. Every call here may block.
"""

import json
import re
from pathlib import Path
from typing import Any

from rolloutd.inference.engines.base import Refused
from rolloutd.inference.workers.folders import Tensors, read_folder, read_headers, some
from rolloutd.inference.workers.tensor_names import NOT_FOR_TEXT, TensorNames
from rolloutd.model import adapters

# SGLang finds a module by its layer's number and its own name, whatever comes before them.
_IN_LAYER = re.compile(r"\blayers\.\d+\..+")
# It joins these projections, and fills in only some of the missing ones.
_NEEDS = {"q_proj": "v_proj", "k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


def check_adapter(path: str, names: TensorNames, *, must_see: bool) -> bool:
    """Raises `Refused`, or gives whether this service can read the folder."""
    if (found := read_folder(path, _read, must_see=must_see)) is None:
        return False
    config, tensors = found
    if fault := adapters.config_fault(config):
        raise Refused(fault)
    if names.enabled and (weights := layer_weights(names)):
        _check_tensors(tensors, config["r"], weights)
    return True


def layer_weights(names: TensorNames) -> dict[str, tuple[int, ...]]:
    """The shape of each matrix in the text model's layers, by its module's name."""
    return {
        name.removesuffix(".weight"): tensor.shape
        for name, tensor in names.reference.items()
        if _place(name) and name.endswith(".weight") and len(tensor.shape) == 2
    }


def _read(folder: Path) -> tuple[dict[str, Any], Tensors]:
    files = {file.name for file in folder.iterdir()}
    if lacking := {adapters.CONFIG_FILE, adapters.WEIGHTS_FILE} - files:
        raise Refused(
            f"inference.lora is set, and {folder} is no adapter: it has no {min(lacking)}"
        )
    if others := {name for name in files if name.endswith(".safetensors")} - {
        adapters.WEIGHTS_FILE
    }:
        raise Refused(f"SGLang would read {min(others)} in {folder} as a part of the adapter")
    config = json.loads((folder / adapters.CONFIG_FILE).read_bytes())
    if not isinstance(config, dict):
        raise ValueError(f"{adapters.CONFIG_FILE} holds no object")
    return config, read_headers([folder / adapters.WEIGHTS_FILE])


def _check_tensors(given: Tensors, rank: int, weights: dict[str, tuple[int, ...]]) -> None:
    known = {_place(module): shape for module, shape in weights.items()}
    modules = {name: adapters.module_of(name) or "" for name in given}
    if unknown := [name for name, module in modules.items() if _place(module) not in known]:
        raise Refused(
            f"engines adapt only the linear modules in the model's layers, and have no place for "
            f"{some(unknown)}"
        )
    adapted = set(modules.values())
    for module in sorted(adapted):
        rows, columns = known[_place(module)]
        shapes = (rank, columns), (rows, rank)
        for name, shape in zip(adapters.tensor_names(module), shapes, strict=True):
            if name not in given:
                raise Refused(f"the adapter lacks {name}")
            if given[name].shape != shape:
                raise Refused(f"{name} has the shape {given[name].shape}, not {shape}")
        parent, _, own = module.rpartition(".")
        partner = f"{parent}.{_NEEDS.get(own, own)}"
        if partner not in adapted and _place(partner) in known:
            raise Refused(
                f"SGLang cannot adapt {own} without {_NEEDS[own]}; add that to target_modules"
            )


def _place(name: str) -> str:
    found = _IN_LAYER.search(name)
    return found[0] if found and not NOT_FOR_TEXT.search(name) else ""
