"""Writes the trainer's model as a checkpoint, one shard in memory at a time, or its adapter."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from rolloutd.client.weights.models import ModelWeights
from rolloutd.client.weights.sources import split
from rolloutd.core.weights_check import WRITTEN_BY_CLIENT
from rolloutd.errors import InvalidRequest
from rolloutd.model import adapters

SHARD_BYTES = 2 << 30

_STAGING = ".rolloutd-writing"
_MODEL_FILES = "model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"


def write_folder(weights: ModelWeights, folder: Path, *, lora: bool = False) -> None:
    """With `lora` it writes only the model's adapter, which is otherwise merged.

    The folder's earlier weights stay whole until all the new files are written.
    """
    weights.check_numbers()
    staging = folder / _STAGING
    try:
        shutil.rmtree(staging, ignore_errors=True)  # A trainer that was killed leaves it.
        staging.mkdir(parents=True)
        (_write_adapter if lora else _write_model)(weights, staging)
        for earlier in _earlier_weights(folder, lora=lora):  # An engine could mix old and new.
            earlier.unlink()
        for file in sorted(staging.iterdir(), key=lambda file: file.suffix != ".safetensors"):
            file.replace(folder / file.name)
    except (OSError, SafetensorError) as error:
        raise InvalidRequest(f"cannot write the weights to {folder}: {error}") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def require_own(folder: Path, *, lora: bool) -> None:
    """Refuses a folder in which `write_folder` would replace something that it did not write."""
    files = [file for file in _earlier_weights(folder, lora=lora) if file.suffix == ".safetensors"]
    config = folder / (adapters.CONFIG_FILE if lora else "config.json")
    foreign = [f for f in files if not _is_ours(f)] if files else [config] * config.exists()
    if foreign:
        raise InvalidRequest(
            f"update_weights would overwrite {foreign[0]}, which it did not write. Give another "
            "path, or leave out model= to load that folder as it is."
        )


def has_tensors_of(folder: Path, other: Path) -> bool:
    """Whether each tensor of `other` is the same in `folder`, as far as both float types can tell.

    It is false if `other` cannot be read from here.
    """
    with ExitStack() as stack:
        try:
            own, theirs = (
                {
                    name: opened
                    for file in each.glob("*.safetensors")
                    for opened in [stack.enter_context(safe_open(file, framework="pt"))]
                    for name in opened.keys()  # noqa: SIM118
                }
                for each in (folder, other)
            )
        except (OSError, SafetensorError):
            return False
        return bool(theirs) and all(
            name in own and _same(own[name].get_tensor(name), opened.get_tensor(name))
            for name, opened in theirs.items()
        )


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    narrower = first.dtype if first.itemsize < second.itemsize else second.dtype
    return torch.equal(first.to(narrower), second.to(narrower))


def _earlier_weights(folder: Path, *, lora: bool) -> list[Path]:
    patterns = [adapters.WEIGHTS_FILE] if lora else _MODEL_FILES
    return [file for pattern in patterns for file in sorted(folder.glob(pattern))]


def _is_ours(file: Path) -> bool:
    try:
        with safe_open(file, framework="pt") as opened:
            return bool(opened.metadata() == WRITTEN_BY_CLIENT)
    except (OSError, SafetensorError):
        return False


def _write_adapter(weights: ModelWeights, folder: Path) -> None:
    for name, content in weights.adapter().items():
        (folder / name).write_bytes(content)


def _write_model(weights: ModelWeights, folder: Path) -> None:
    weights.plain.config.save_pretrained(folder)
    if generation := getattr(weights.plain, "generation_config", None):
        generation.to_json_file(folder / "generation_config.json")
    shards, tensors = split(weights, SHARD_BYTES), weights.tensors()
    places: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        numbering = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        file = folder / f"model{numbering}.safetensors"
        # They are copied, since safetensors refuses the views of one tensor that experts are.
        shard = {name: next(tensors).contiguous().to("cpu", copy=True) for name in names}
        save_file(shard, file, WRITTEN_BY_CLIENT)
        shutil.copymode(folder / "config.json", file)  # safetensors lets only its owner read it.
        places |= dict.fromkeys(names, file.name)
    if len(shards) > 1:
        size = sum(tensor.nbytes for tensor in weights.outline.values())
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
