"""One checkpoint for a Hugging Face model, its optimizer and the buffer. It needs torch.

Under `torch.distributed`, every rank calls these, and every rank must hold the whole model, as with
DDP. A set is a folder `step-N`, with the buffer's checkpoint of the same name.
"""

import json
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist

from rolloutd.client import Client
from rolloutd.client.weights.folders import write_folder
from rolloutd.client.weights.models import ModelWeights
from rolloutd.errors import CheckpointError, Error, NotFound
from rolloutd.system.disk import sync

__all__ = ["resume_checkpoint", "save_checkpoint"]

log = logging.getLogger(__name__)

# In folders of their own, as engines load every .safetensors file that lies beside the weights.
_TENSORS, _VALUES = "optimizer/tensors.safetensors", "optimizer/values.json"
_TRAINED = "peft/trained.safetensors"
_COMPLETE = "complete"


def save_checkpoint(
    folder: str | os.PathLike[str],
    step: int,
    *,
    buffer: Client,
    model: Any,
    optimizer: Any,
    keep: int = 2,
) -> Path:
    """Saves all three under `step`, and gives the set's folder, which holds the model.

    If the workers do not have this step's weights yet, they load them from there. So it can take
    the place of `update_weights`.

    Args:
        folder: The workers must be able to read it.
        step: The last batch trained on.
        buffer: It keeps its own part, in `checkpoints.dir`.
        model: It needs `save_pretrained`. A DDP wrapper is looked through. Of a peft model, the
            folder holds the adapter under `inference.lora`, and otherwise the merged model.
        optimizer: A torch optimizer.
        keep: How many of the newest sets stay. Keep it within the config's `checkpoints.keep`.
    """
    root = Path(folder).absolute()
    path = root / f"step-{step}"

    def save() -> int:
        (path / _COMPLETE).unlink(missing_ok=True)
        (path / _TENSORS).parent.mkdir(parents=True, exist_ok=True)
        _save_model(getattr(model, "module", model), path, buffer)
        _save_optimizer(optimizer, path)
        for file in path.rglob("*"):
            sync(file)
        if buffer.status().model_step < step:
            buffer.update_weights(model_step=step, path=path)
        buffer.save(path.name, train_step=step)
        (path / _COMPLETE).touch()
        sync(path)
        in_use = buffer.status().weights_paths
        for older in [own for own in _complete_steps(root) if own < step][max(0, keep - 1) :]:
            if str(old := root / f"step-{older}") not in in_use:
                (old / _COMPLETE).unlink()
                shutil.rmtree(old)
        return step

    _on_first_rank(save, model)
    return path


def resume_checkpoint(
    folder: str | os.PathLike[str], *, buffer: Client, model: Any, optimizer: Any
) -> int:
    """Rewinds all three to the newest complete set, and gives its step.

    If `folder` has no set at all, it calls `buffer.start(fresh=True)` and gives 0.

    Raises:
        CheckpointError: There are sets, but the buffer can resume from none of them.
    """
    root = Path(folder).absolute()

    def rewind_buffer() -> int:
        steps = _complete_steps(root)
        for step in steps:
            try:
                buffer.resume(f"step-{step}", replace=True, weights_path=root / f"step-{step}")
            except (NotFound, CheckpointError) as error:
                log.warning("passing over %s: %s", root / f"step-{step}", error)
            else:
                return step
        if steps:
            raise CheckpointError(f"the buffer can resume from none of the steps {steps} in {root}")
        buffer.start(fresh=True)
        return 0

    if step := _on_first_rank(rewind_buffer, model):
        path = root / f"step-{step}"
        _load_model(getattr(model, "module", model), path)
        _load_optimizer(optimizer, path)
    return step


def _complete_steps(root: Path) -> list[int]:
    """Newest first."""
    names = (
        marker.parent.name.removeprefix("step-") for marker in root.glob(f"step-*/{_COMPLETE}")
    )
    return sorted((int(name) for name in names if name.isdigit()), reverse=True)


def _on_first_rank(work: Callable[[], int], model: Any) -> int:
    """The other ranks wait for the result, and fail if the first does."""
    if not dist.is_initialized():
        return work()
    result = torch.tensor([-1], device=next(model.parameters()).device)
    try:
        if dist.get_rank() == 0:
            result[0] = work()
    finally:
        dist.broadcast(result, src=0)
    if result < 0:
        raise Error("rank 0 failed to save or resume; see its error")
    return int(result)


def _save_model(model: Any, path: Path, buffer: Client) -> None:
    """What the workers get of a peft model is no base for more training, so that is kept apart."""
    if not hasattr(model, "peft_config"):
        model.save_pretrained(path)
        return
    write_folder(ModelWeights(model), path, lora=buffer.status().lora)
    (path / _TRAINED).parent.mkdir(exist_ok=True)
    safetensors.torch.save_file(_trained(model), path / _TRAINED)


def _load_model(model: Any, path: Path) -> None:
    if not hasattr(model, "peft_config"):
        model.load_state_dict(type(model).from_pretrained(path, dtype=model.dtype).state_dict())
        return
    saved = safetensors.torch.load_file(path / _TRAINED) if (path / _TRAINED).exists() else {}
    shapes = [
        {name: t.shape for name, t in tensors.items()} for tensors in (saved, _trained(model))
    ]
    if shapes[0] != shapes[1]:
        raise CheckpointError(f"{path} was not saved from a model with this adapter's settings")
    model.load_state_dict(saved, strict=False)


def _trained(model: Any) -> dict[str, torch.Tensor]:
    return {
        name: p.detach().contiguous() for name, p in model.named_parameters() if p.requires_grad
    }


def _save_optimizer(optimizer: Any, path: Path) -> None:
    saved, tensors, values = optimizer.state_dict(), {}, {}
    for index, state in saved["state"].items():
        for name, value in state.items():
            if torch.is_tensor(value):
                tensors[f"{index}/{name}"] = value.contiguous()
            else:
                values[f"{index}/{name}"] = value
    safetensors.torch.save_file(tensors, path / _TENSORS)
    content = {"state": values, "param_groups": saved["param_groups"]}
    (path / _VALUES).write_text(json.dumps(content, default=torch.Tensor.tolist))


def _load_optimizer(optimizer: Any, path: Path) -> None:
    content = json.loads((path / _VALUES).read_text())
    state: dict[int, dict[str, Any]] = {}
    for key, value in (content["state"] | safetensors.torch.load_file(path / _TENSORS)).items():
        index, _, name = key.partition("/")
        # The file is mapped, and will be deleted or written again.
        state.setdefault(int(index), {})[name] = value.clone() if torch.is_tensor(value) else value
    optimizer.load_state_dict({"state": state, "param_groups": content["param_groups"]})
