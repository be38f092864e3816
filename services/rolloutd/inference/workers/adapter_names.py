"""Whether an adapter fits the run's model and the engine. Calls may block."""

import json
import re
from pathlib import Path
from typing import Any

from rolloutd.core.samples import NOT_FOR_TEXT
from rolloutd.core.weights_check import some
from rolloutd.inference.engines.base import Engine, Refused
from rolloutd.inference.workers.contents import Contents, Tensors, read_folder
from rolloutd.inference.workers.tensor_names import TensorNames
from rolloutd.model import adapters

# Engines find a module by its layer's number and its own name, whatever comes before them.
_IN_LAYER = re.compile(r"\blayers\.\d+\..+")


def check_adapter(path: str, names: TensorNames, engine: Engine) -> Contents:
    """Raises `Refused`, or gives what the folder holds."""
    found = read_folder(path, _read, must_see=engine.sees_our_files or names.enabled)
    if found is None:
        return Contents()
    config, contents = found
    if fault := adapters.config_fault(config):
        raise Refused(fault)
    tensors = contents.tensors
    if names.enabled and tensors and (weights := layer_weights(names.required_reference())):
        _check_tensors(tensors, config["r"], weights)
        adapted = {_place(adapters.module_of(name) or "") for name in tensors}
        if fault := engine.adapter_fault(adapted, set(map(_place, weights)) - adapted):
            raise Refused(fault)
    return contents


def layer_weights(checkpoint: Tensors) -> dict[str, tuple[int, ...]]:
    """The shape of each matrix in the text model's layers, by its module's name."""
    return {
        name.removesuffix(".weight"): tensor.shape
        for name, tensor in checkpoint.items()
        if _place(name) and name.endswith(".weight") and len(tensor.shape) == 2
    }


def _read(folder: Path) -> tuple[dict[str, Any], Contents]:
    files = {file.name for file in folder.iterdir()}
    if lacking := {adapters.CONFIG_FILE, adapters.WEIGHTS_FILE} - files:
        raise Refused(
            f"inference.lora is set, and {folder} is no adapter: it has no {min(lacking)}"
        )
    if others := {n for n in files if n.endswith(".safetensors") and n != adapters.WEIGHTS_FILE}:
        raise Refused(f"an engine would read {min(others)} in {folder} as a part of the adapter")
    config = json.loads((folder / adapters.CONFIG_FILE).read_bytes())
    if not isinstance(config, dict):
        raise ValueError(f"{adapters.CONFIG_FILE} holds no object")
    contents = Contents.of_files(
        [folder / adapters.WEIGHTS_FILE], f"{config.get('lora_alpha')}".encode()
    )
    contents.check_numbers()
    return config, contents


def _check_tensors(given: Tensors, rank: int, weights: dict[str, tuple[int, ...]]) -> None:
    known = {_place(module): shape for module, shape in weights.items()}
    modules = {name: adapters.module_of(name) or "" for name in given}
    if unknown := [name for name, module in modules.items() if _place(module) not in known]:
        raise Refused(
            f"engines adapt only the linear modules in the model's layers, and have no place for "
            f"{some(unknown)}"
        )
    for module in sorted(set(modules.values())):
        rows, columns = known[_place(module)]
        shapes = (rank, columns), (rows, rank)
        for name, shape in zip(adapters.tensor_names(module), shapes, strict=True):
            if name not in given:
                raise Refused(f"the adapter lacks {name}")
            if given[name].shape != shape:
                raise Refused(f"{name} has the shape {given[name].shape}, not {shape}")


def _place(name: str) -> str:
    found = _IN_LAYER.search(name)
    return found[0] if found and not NOT_FOR_TEXT.search(name) else ""
