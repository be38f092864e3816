"""Writes the trainer's model as a checkpoint, one shard in memory at a time, or its adapter."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save, save_file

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


def model_files(weights: ModelWeights, shard_bytes: int) -> Iterator[tuple[str, bytes]]:
    """The name and content of each file of such a checkpoint, made only when it is asked for."""
    with tempfile.TemporaryDirectory() as folder:
        plan = _write_settings(weights, Path(folder), shard_bytes)
        settings = [(file.name, file.read_bytes()) for file in Path(folder).iterdir()]
    yield from settings
    for name, shard in _shards(weights, plan):
        yield name, save(shard, WRITTEN_BY_CLIENT)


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
    for name, shard in _shards(weights, _write_settings(weights, folder, SHARD_BYTES)):
        save_file(shard, folder / name, WRITTEN_BY_CLIENT)
        # safetensors lets only its owner read it.
        shutil.copymode(folder / "config.json", folder / name)


def _write_settings(weights: ModelWeights, folder: Path, shard_bytes: int) -> dict[str, list[str]]:
    """Writes all but the shards. Gives, by each shard's file, the names of its tensors."""
    weights.plain.config.save_pretrained(folder)
    if generation := getattr(weights.plain, "generation_config", None):
        generation.to_json_file(folder / "generation_config.json")
    if len(runs := split(weights, shard_bytes)) == 1:
        return {"model.safetensors": runs[0]}
    plan = {f"model-{n:05}-of-{len(runs):05}.safetensors": run for n, run in enumerate(runs, 1)}
    size = sum(tensor.nbytes for tensor in weights.outline.values())
    places = {name: file for file, names in plan.items() for name in names}
    index = {"metadata": {"total_size": size}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return plan


def _shards(
    weights: ModelWeights, plan: dict[str, list[str]]
) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
    tensors = weights.tensors()
    for file, names in plan.items():
        # They are copied, since safetensors refuses the views of one tensor that experts are.
        yield file, {name: next(tensors).contiguous().to("cpu", copy=True) for name in names}
