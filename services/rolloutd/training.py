"""One checkpoint for a Hugging Face model, its optimizer and the buffer. It needs torch.

Under `torch.distributed`, every rank calls these. For a set, every rank must hold the whole model,
as with DDP. A set is a folder `step-N`, which names the buffer's checkpoint.
"""

import json
import logging
import os
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
import torch.distributed as dist

from rolloutd.client import Client
from rolloutd.client.checkpoint_sets import (
    TENSORS,
    TRAINED,
    VALUES,
    CheckpointSets,
    is_complete,
    step_of,
)
from rolloutd.client.weights.first_rank import on_first_rank
from rolloutd.client.weights.folders import has_tensors_of, require_own, write_folder
from rolloutd.client.weights.models import ModelWeights
from rolloutd.client.weights.sources import non_finite, require_numbers
from rolloutd.client.weights.unwrapping import plain_name, runnable
from rolloutd.core.delta_paths import is_delta, place_of
from rolloutd.core.results import RunStatus
from rolloutd.errors import (
    CheckpointError,
    Conflict,
    InvalidRequest,
    NotFound,
    WeightsRejected,
    brief,
)

__all__ = ["resume_checkpoint", "save_checkpoint", "save_model"]

log = logging.getLogger(__name__)
T = TypeVar("T")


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

    The workers load the model from there, unless they have the same weights from another folder.
    So it can take the place of `update_weights`.

    Args:
        folder: The workers must be able to read it.
        step: The last batch trained on.
        buffer: It keeps its own part, in `checkpoints.dir`.
        model: A transformers model: plain, DDP, compiled or peft. Of a peft model, the folder holds
            the adapter under `inference.lora`, and otherwise the merged model.
        optimizer: A torch optimizer.
        keep: How many of the newest sets stay, each with the buffer's part. Sets that the run has
            gone back past are deleted first. Files that no save wrote always stay.

    Raises:
        Conflict: The run is not at `step`.
        CheckpointError: The set's folder holds another model.
        InvalidRequest: The model holds NaN or infinity. Nothing has changed.
    """
    step, keep = _whole("step", step, least=0), _whole("keep", keep, least=1)
    sets = CheckpointSets(_root(folder))

    def save() -> None:
        run = buffer.status()
        if not run.model_step <= step <= run.train_step:
            raise Conflict(
                f"cannot save step {step}: the run is at model_step {run.model_step} and "
                f"train_step {run.train_step}"
            )
        require_numbers(non_finite(_unwrapped(model).state_dict()))
        needed = [sets.buffer_name(own) for own in sets.steps()]
        path, owner = sets.path(step), sets.owner()
        with sets.writing(step, run.weights_paths) as staging:
            _save_model(_unwrapped(model), staging, lora=run.lora)
            _save_optimizer(optimizer, staging)
            sets.install(step, owner)
            if served := next(filter(is_delta, run.weights_paths), ""):
                # Such workers may not see the set. If they have its weights, the delta is empty.
                buffer.update_weights(
                    model_step=step, model=model, path=place_of(served), delta=True
                )
            elif _must_load(run, step, path):
                buffer._load_set(step, path)
            saved = buffer._save_set(path.name, step, owner, needed)
            sets.complete(
                step, saved.name, saved.weights_version, saved.weights_path if served else ""
            )
        sets.prune(keep, buffer.status().weights_paths)

    _on_first_rank(save, model)
    return sets.path(step)


def resume_checkpoint(
    folder: str | os.PathLike[str],
    *,
    buffer: Client,
    model: Any,
    optimizer: Any,
    step: int | None = None,
) -> int:
    """Rewinds all three to a complete set, and gives its step.

    If `folder` has no set and the run has not been trained, it changes nothing and gives 0. A set
    that does not fit one of the three changes none of them.

    Args:
        folder: As given to `save_checkpoint`, or one set's own folder.
        buffer: The run's client.
        model: As for `save_checkpoint`.
        optimizer: A torch optimizer.
        step: The set to resume. None means the one that was last saved or resumed, or, if the
            buffer cannot resume that one, the set before it.

    Raises:
        NotFound: The set that was asked for is missing or unfinished.
        Conflict: `folder` has no set, but the run has been trained.
        CheckpointError: The set has changed or does not fit, or the buffer can resume from none.
    """
    root, asked = _root(folder), None if step is None else _whole("step", step, least=0)
    if step_of(root) is not None and not any(map(is_complete, root.glob("step-*"))):
        if step not in (None, step_of(root)):
            raise InvalidRequest(f"{root} is not the set of step {step}")
        root, asked = root.parent, step_of(root)
    sets = CheckpointSets(root)

    @lru_cache(1)
    def read(step: int) -> Callable[[], None]:
        return _read(sets.path(step), _unwrapped(model), optimizer)

    def rewind() -> int:
        for candidate in (candidates := _candidates(sets, asked, buffer)):
            sets.verify(candidate)
            read(candidate)
            try:
                _resume_buffer(buffer, sets, candidate)
            except (NotFound, CheckpointError) as error:
                if asked is not None:
                    raise
                log.warning("passing over %s: %s", sets.path(candidate), error)
            else:
                sets.make_newest(candidate)
                return candidate
        if candidates:
            raise CheckpointError(
                f"the buffer can resume from none of the steps {candidates} in {root}"
            )
        return 0

    resumed = _on_first_rank(rewind, model)
    if resumed or is_complete(sets.path(0)):
        load = read(resumed)
        load()
    return resumed


def _resume_buffer(buffer: Client, sets: CheckpointSets, step: int) -> None:
    """Workers that took deltas may not see the set, so they load it only if the deltas are lost."""
    name, mark = sets.buffer_name(step), sets.mark(step)
    resume = partial(buffer.resume, name, replace=True, weights_version=mark.weights_version)
    if mark.delta_path:
        try:
            resume(weights_path=mark.delta_path)
            return
        except WeightsRejected as error:
            log.warning("loading %s in place of the delta update: %s", sets.path(step), error)
    resume(weights_path=sets.path(step))


def save_model(model: Any, folder: str | os.PathLike[str], *, adapter: bool = False) -> None:
    """Writes a Hugging Face folder as `update_weights` does, and tells no worker.

    Args:
        model: As for `update_weights`. One rank calls this, or every rank under FSDP2.
        folder: It must not hold weights that something else wrote.
        adapter: Write only a peft model's adapter, which is otherwise merged.
    """
    weights, path = ModelWeights(model), _root(folder)

    def write() -> None:
        require_own(path, lora=adapter)
        write_folder(weights, path, lora=adapter)

    weights.on_first_rank(write)


def _root(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise InvalidRequest(f"folder must be a path, not {folder!r:.60}")
    return Path(folder).absolute()


def _whole(name: str, value: object, *, least: int) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise InvalidRequest(f"{name} must be a whole number, at least {least}, not {value!r:.60}")
    return int(value)


def _must_load(run: RunStatus, step: int, path: Path) -> bool:
    """The step alone does not say so: the model may have changed since the step's update."""
    if run.model_step < step or str(path) in run.weights_paths:
        return True
    if not run.weights_paths:  # A broadcast leaves nothing to compare, and a release loses it.
        return "weights" not in run.released
    return not all(has_tensors_of(path, Path(served)) for served in run.weights_paths)


def _candidates(sets: CheckpointSets, asked: int | None, buffer: Client) -> list[int]:
    """The steps to try, in order. There are none only if the run may begin at step 1."""
    steps = sets.steps()
    if asked is not None:
        if asked not in steps:
            has = f"the steps {sorted(steps)}" if steps else "none"
            raise NotFound(f"{sets.root} has no complete checkpoint of step {asked}; it has {has}")
        return [asked]
    if not steps and (run := buffer.status()).model_step:
        raise Conflict(
            f"{sets.root} has no checkpoint, but the run '{run.run}' has been trained to step "
            f"{run.model_step}. Give the folder that it was saved to. To empty the run and begin "
            "again, first call buffer.start(fresh=True)."
        )
    return sets.current_branch()


def _on_first_rank(work: Callable[[], T], model: Any) -> T:
    return on_first_rank(work, next(model.parameters()).device) if dist.is_initialized() else work()


def _unwrapped(model: Any) -> Any:
    inner = runnable(getattr(model, "module", model))
    if not hasattr(inner, "save_pretrained"):
        raise InvalidRequest(f"{type(inner).__name__} is no transformers model")
    return inner


def _save_model(model: Any, path: Path, *, lora: bool) -> None:
    """What the workers get of a peft model is no base for more training, so that is kept apart."""
    if not hasattr(model, "peft_config"):
        model.save_pretrained(path, state_dict=_by_plain_name(model.state_dict()))
        return
    write_folder(ModelWeights(model), path, lora=lora)
    (path / TRAINED).parent.mkdir(exist_ok=True)
    trained = {name: own.contiguous() for name, own in _by_plain_name(_trained(model)).items()}
    safetensors.torch.save_file(trained, path / TRAINED)


def _read(path: Path, model: Any, optimizer: Any) -> Callable[[], None]:
    """Checks that the set fits, and gives the function that loads it."""
    try:
        pairs, state = _read_model(model, path), _read_optimizer(optimizer, path)
    except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"cannot read {path}: {brief(error)}") from error

    def load() -> None:
        for own, saved in pairs:
            own.copy_(saved)
        optimizer.load_state_dict(state)

    return load


def _read_model(model: Any, path: Path) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each of the model's tensors, with the saved one."""
    if hasattr(model, "peft_config"):
        saved = safetensors.torch.load_file(path / TRAINED) if (path / TRAINED).exists() else {}
        own, what = _trained(model), "a model with this adapter's settings"
    else:
        loaded, report = type(model).from_pretrained(
            path, dtype=model.dtype, output_loading_info=True
        )
        # transformers fills a tensor that the files lack with random values.
        saved = {k: v for k, v in loaded.state_dict().items() if k not in report["missing_keys"]}
        own, what = model.state_dict(), "a model like this one"
    saved, own = _by_plain_name(saved), _by_plain_name(own)
    shapes = [{k: v.shape for k, v in each.items()} for each in (saved, own)]
    if shapes[0] != shapes[1]:
        raise CheckpointError(f"{path} was not saved from {what}")
    return [(own[name], saved[name]) for name in own]


def _trained(model: Any) -> dict[str, torch.Tensor]:
    return {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}


def _by_plain_name(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {plain_name(name): tensor for name, tensor in tensors.items()}


def _save_optimizer(optimizer: Any, path: Path) -> None:
    saved, tensors, values = optimizer.state_dict(), {}, {}
    for index, state in saved["state"].items():
        for name, value in state.items():
            if torch.is_tensor(value):
                tensors[f"{index}/{name}"] = value.contiguous()
            else:
                values[f"{index}/{name}"] = value
    safetensors.torch.save_file(tensors, path / TENSORS)
    content = {"state": values, "param_groups": saved["param_groups"]}
    (path / VALUES).write_text(json.dumps(content, default=torch.Tensor.tolist))


def _read_optimizer(optimizer: Any, path: Path) -> dict[str, Any]:
    content = json.loads((path / VALUES).read_text())
    both = content["param_groups"], optimizer.param_groups
    saved_sizes, sizes = ([len(group["params"]) for group in groups] for groups in both)
    if saved_sizes != sizes:
        raise CheckpointError(f"{path} was not saved from an optimizer of these parameters")
    state: dict[int, dict[str, Any]] = {}
    for key, value in (content["state"] | safetensors.torch.load_file(path / TENSORS)).items():
        index, _, name = key.partition("/")
        # The file is mapped, and will be deleted or written again.
        state.setdefault(int(index), {})[name] = value.clone() if torch.is_tensor(value) else value
    return {"state": state, "param_groups": content["param_groups"]}
