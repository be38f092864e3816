"""Whether a folder or a broadcast fits the run's model. SGLang skips unknown names in silence.

The reference is the checkpoint that the config's `model` names. Only the headers of safetensors
files are read, and every call here may block.
"""

import json
import logging
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub

from rolloutd.errors import brief
from rolloutd.inference.engines.base import Refused
from rolloutd.inference.workers.folders import Tensor, Tensors, read_folder, read_headers, some
from rolloutd.model import adapters
from rolloutd.v1.buffer_pb2 import Bucket

log = logging.getLogger(__name__)

_INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"-\d+-of-(\d+)\.safetensors$")
_FLOATS = {"F16", "BF16", "F32", "F64", "float16", "bfloat16", "float32", "float64"}
_BODY = re.compile(r"^(model|transformer)\.")
_LAYER = re.compile(r"^model\.layers\.(\d+)\.")
# Older checkpoints hold rotary tables and attention masks, which engines compute themselves.
_COMPUTED = re.compile(r"(inv_freq|_cached|\.(attn|attention)\.(masked_)?bias)$")
# A trainer's text model has no draft head, and no encoder for other media.
NOT_FOR_TEXT = re.compile(r"mtp|nextn|visual|vision|audio|multi_modal|mm_projector")
_FINAL_NORM = re.compile(r"^[a-z_.]*\b(norm|ln_f|norm_f|final_layer_?norm)\.weight$")
_HINTS = {
    "module.": "a DDP wrapper",
    "_orig_mod.": "torch.compile",
    "base_model.": "peft",
    "lora_A": "peft",
    "experts.gate_up_proj": "transformers' fused experts",
}


class TensorNames:
    """Each check raises `Refused`. With `whole`, a worker has no weights to fill the gaps with."""

    def __init__(self, model: str, *, enabled: bool) -> None:
        self._model = model
        self.enabled = enabled

    def check_buckets(self, buckets: Iterable[Bucket], *, whole: bool) -> None:
        specs = (spec for bucket in buckets for spec in bucket.tensors)
        self._check({s.name: Tensor(tuple(s.shape), s.dtype) for s in specs}, whole)

    def check_folder(self, path: str, *, whole: bool, must_see: bool) -> bool:
        """Gives whether this service can read the folder. If not, only the engine can judge it.

        `must_see` says that the engine could not read it either.
        """
        if path == self._model:
            return True
        if (tensors := read_folder(path, _read_weights, must_see=must_see)) is None:
            return False
        if tensors:
            self._check(tensors, whole)
        return True

    def final_norm(self) -> tuple[str, tuple[int, ...]] | None:
        """The name and shape of a small tensor that every logprob depends on."""
        found = [name for name in self.reference if _FINAL_NORM.search(name)]
        name = next((name for name in found if not NOT_FOR_TEXT.search(name)), None)
        return (name, self.reference[name].shape) if name else None

    def _check(self, given: Tensors, whole: bool) -> None:
        if not self.enabled or not self.reference:
            return
        known = self.reference
        if not any(map(_BODY.match, known)):  # GPT-2's checkpoint, for one, has no such prefix.
            given = {_BODY.sub("", name): tensor for name, tensor in given.items()}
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
        if whole and (lacking := [n for n in known if n not in given and self._is_needed(n)]):
            raise Refused(
                "a worker's weights were released or spoiled, so it needs them all, and these "
                f"lack {some(lacking)}"
            )

    def _is_spare(self, name: str) -> bool:
        """Engines ignore a tensor of this name, and are right to."""
        is_tied_head = name.endswith("lm_head.weight") and not name.startswith(tuple(_HINTS))
        tied = is_tied_head and self._config.get("tie_word_embeddings", True)
        return bool(tied or _COMPUTED.search(name))

    def _is_needed(self, name: str) -> bool:
        layer, layers = _LAYER.match(name), self._config.get("num_hidden_layers")
        is_draft_layer = layer and layers and int(layer[1]) >= layers
        return not (is_draft_layer or self._is_spare(name) or NOT_FOR_TEXT.search(name))

    @cached_property
    def _config(self) -> dict[str, Any]:
        from transformers.utils.hub import cached_file

        path = cached_file(self._model, "config.json")
        config: dict[str, Any] = json.loads(Path(str(path)).read_bytes())
        return {**config.get("text_config", {}), **config}

    @cached_property
    def reference(self) -> Tensors:
        """The tensors of the config's model. Empty if they cannot be read."""
        try:
            found, cause = _checkpoint_tensors(self._model), "it has no safetensors here"
            self._config  # noqa: B018 - an error in reading it belongs here too
        except Exception as error:  # noqa: BLE001 - the hub raises many unrelated types
            found, cause = {}, brief(error)
        if not found:
            log.warning("cannot check new weights against the names in %s: %s", self._model, cause)
        return found


def _checkpoint_tensors(model: str) -> Tensors:
    if Path(model).is_dir():
        return read_headers(_weight_files(Path(model)))
    cached = huggingface_hub.try_to_load_from_cache(model, "config.json")
    if isinstance(cached, str) and (files := _weight_files(Path(cached).parent)):
        return read_headers(files)
    return {
        name: Tensor(tuple(info.shape), info.dtype)
        for file in huggingface_hub.get_safetensors_metadata(model).files_metadata.values()
        for name, info in file.tensors.items()
    }


def _read_weights(folder: Path) -> Tensors:
    files = _weight_files(folder)
    if (folder / adapters.CONFIG_FILE).exists() and not files:
        raise Refused(
            f"{folder} holds only a peft adapter. Set inference.lora, or give update_weights the "
            "peft model as model=, which merges it."
        )
    return read_headers(files)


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
