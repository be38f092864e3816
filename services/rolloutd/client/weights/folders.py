"""Writes the trainer's model as a checkpoint, one shard in memory at a time, or its adapter."""

import json
import shutil
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from rolloutd.client.weights.models import ModelWeights
from rolloutd.client.weights.sources import split
from rolloutd.errors import InvalidRequest

SHARD_BYTES = 2 << 30


def write_folder(weights: ModelWeights, folder: Path, *, lora: bool = False) -> None:
    """With `lora` it writes only the model's adapter, which is otherwise merged."""
    try:
        (_write_adapter if lora else _write_model)(weights, folder)
    except (OSError, SafetensorError) as error:
        raise InvalidRequest(f"cannot write the weights to {folder}: {error}") from None


def _write_adapter(weights: ModelWeights, folder: Path) -> None:
    files = weights.adapter()
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).unlink(missing_ok=True)  # A server may still map the earlier file.
        (folder / name).write_bytes(content)


def _write_model(weights: ModelWeights, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for pattern in "model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors":
        for earlier in folder.glob(pattern):  # An engine could take them for the new ones.
            earlier.unlink()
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
        save_file(shard, file, {"format": "pt"})
        shutil.copymode(folder / "config.json", file)  # safetensors lets only its owner read it.
        places |= dict.fromkeys(names, file.name)
    if len(shards) > 1:
        size = sum(tensor.nbytes for tensor in weights.outline.values())
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
