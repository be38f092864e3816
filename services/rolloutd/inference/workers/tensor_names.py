"""Whether a folder or a broadcast fits the run's model. Some servers skip unknown names.

The reference is the checkpoint that the config's `model` names. Every call here may block.
"""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
from safetensors import SafetensorError

from rolloutd.core.samples import COMPUTED, NOT_FOR_TEXT
from rolloutd.core.weights_check import some
from rolloutd.errors import brief
from rolloutd.inference.engines.base import Refused
from rolloutd.inference.workers.contents import Contents, Tensor, Tensors, read_folder, read_headers
from rolloutd.model import adapters
from rolloutd.model.files import text_config

_INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"-\d+-of-(\d+)\.safetensors$")
_FLOATS = {"F16", "BF16", "F32", "F64", "float16", "bfloat16", "float32", "float64"}
_BODY = re.compile(r"^(model|transformer)\.")
_LAYER = re.compile(r"^model\.layers\.(\d+)\.")
_FINAL_NORM = re.compile(r"^[a-z_.]*\b(norm|ln_f|norm_f|final_layer_?norm)\.weight$")
_UNCHECKED = "To load weights unchecked, set inference.weights_check.names to false."
_HINTS = {
    "module.": "a DDP wrapper",
    "_orig_mod.": "torch.compile",
    "base_model.": "peft",
    "lora_A": "peft",
    "experts.gate_up_proj": "transformers' fused experts",
}


class TensorNames:
    """Each check raises `Refused`. So does one that cannot be made, unless checks are off."""

    def __init__(self, model: str, *, enabled: bool) -> None:
        self._model = model
        self._reference: Tensors = {}
        self._trouble = ""  # Why there is no reference.
        self.enabled = enabled

    def check_folder(self, path: str, *, must_see: bool) -> Contents:
        """Gives what the folder holds. With `must_see`, one that cannot be read is refused."""
        if path == self._model:
            return self.model_contents()
        contents = read_folder(path, self._read, must_see=must_see) or Contents()
        self.check(contents.tensors)
        return contents

    def model_contents(self) -> Contents:
        """With no digest, as the config's model is the user's to replace."""
        try:
            return Contents(sample=Contents.of_files(_local_files(self._model)).sample)
        except (OSError, SafetensorError, ValueError, KeyError):  # The engine will name the fault.
            return Contents()

    def final_norm(self) -> tuple[str, tuple[int, ...]] | None:
        """The name and shape of a small tensor that every logprob depends on."""
        found = [name for name in self.reference if _FINAL_NORM.search(name)]
        name = next((name for name in found if not NOT_FOR_TEXT.search(name)), None)
        return (name, self.reference[name].shape) if name else None

    def check(self, given: Tensors) -> None:
        """The model must have each of these tensors."""
        if not (self.enabled and given):
            return
        known, given = self.required_reference(), self._as_in_checkpoint(given)
        if unknown := [name for name in given if name not in known and not self._is_spare(name)]:
            cause = next((c for mark, c in _HINTS.items() if mark in " ".join(unknown)), None)
            hint = f" Such names come from {cause}; update_weights(model=) undoes that."
            raise Refused(f"{self._model} has no {some(unknown)}.{hint if cause else ''}")
        for name, tensor in given.items():
            own = known.get(name, tensor)
            if tensor.shape != own.shape:
                raise Refused(f"{name} has the shape {tensor.shape}, not {own.shape}")
            if (tensor.dtype in _FLOATS) != (own.dtype in _FLOATS):
                raise Refused(
                    f"{name} is {tensor.dtype}, and {own.dtype} in {self._model}: only one of them "
                    "is quantized"
                )

    def lacking(self, given: Tensors) -> list[str]:
        """The model's tensors that an update of these would leave as they are."""
        if not (self.enabled and given):
            return []
        given = self._as_in_checkpoint(given)
        return [name for name in self.reference if name not in given and self._is_needed(name)]

    def _read(self, folder: Path) -> Contents:
        files = _weight_files(folder)
        if (folder / adapters.CONFIG_FILE).exists() and not files:
            raise Refused(
                f"{folder} holds only a peft adapter. Set inference.lora, or give update_weights "
                "the peft model as model=, which merges it."
            )
        if self.enabled and not files and any(folder.glob("*.bin")):
            raise Refused(f"{folder} has no safetensors, so it cannot be checked. {_UNCHECKED}")
        contents = Contents.of_files(files)
        contents.check_numbers()
        return contents

    def _as_in_checkpoint(self, given: Tensors) -> Tensors:
        if any(map(_BODY.match, self.reference)):
            return given
        return {_BODY.sub("", name): tensor for name, tensor in given.items()}  # As GPT-2's is.

    def _is_spare(self, name: str) -> bool:
        """Engines ignore a tensor of this name, and are right to."""
        is_tied_head = name.endswith("lm_head.weight") and not name.startswith(tuple(_HINTS))
        tied = is_tied_head and self._config.get("tie_word_embeddings", True)
        return bool(tied or COMPUTED.search(name))

    def _is_needed(self, name: str) -> bool:
        layer, layers = _LAYER.match(name), self._config.get("num_hidden_layers")
        is_draft_layer = layer and layers and int(layer[1]) >= layers
        return not (is_draft_layer or self._is_spare(name) or NOT_FOR_TEXT.search(name))

    @cached_property
    def _config(self) -> dict[str, Any]:
        return text_config(self._model)

    @property
    def reference(self) -> Tensors:
        """The tensors of the config's model. Empty if they cannot be read just now."""
        if not self._reference:
            try:
                self._config  # noqa: B018 - an error in reading it belongs here too
                self._reference = _checkpoint_tensors(self._model)
                self._trouble = "it has no safetensors here"
            except Exception as error:  # noqa: BLE001 - the hub raises many unrelated types
                self._trouble = brief(error)
        return self._reference

    def required_reference(self) -> Tensors:
        if not (reference := self.reference):
            raise Refused(
                f"cannot check new weights against {self._model}: {self._trouble}. {_UNCHECKED}"
            )
        return reference


def _local_files(model: str) -> list[Path]:
    if Path(model).is_dir():
        return _weight_files(Path(model))
    cached = huggingface_hub.try_to_load_from_cache(model, "config.json")
    return _weight_files(Path(cached).parent) if isinstance(cached, str) else []


def _checkpoint_tensors(model: str) -> Tensors:
    if (files := _local_files(model)) or Path(model).is_dir():
        return read_headers(files)
    return {
        name: Tensor(tuple(info.shape), info.dtype)
        for file in huggingface_hub.get_safetensors_metadata(model).files_metadata.values()
        for name, info in file.tensors.items()
    }


def _weight_files(folder: Path) -> list[Path]:
    names = sorted(path.name for path in folder.iterdir())
    if _INDEX in names:
        listed = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
        return [folder / name for name in sorted(set(listed))]
    if "model.safetensors" in names:
        return [folder / "model.safetensors"]
    names = [n for n in names if n.endswith(".safetensors") and not n.startswith("adapter_model")]
    totals = [int(found[1]) for name in names if (found := _SHARD.search(name))]
    if totals and len(totals) < totals[0]:
        raise ValueError(f"it has {len(totals)} of {totals[0]} shards")
    return [folder / name for name in names]
