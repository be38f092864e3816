"""Forward passes for the transformers engine."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from rolloutd.model.pixels import model_inputs
from rolloutd.model.vision import Vision


class Context(NamedTuple):
    ids: tuple[int, ...]
    images: tuple[bytes, ...] = ()


class Batch:
    """Sequences that are decoded together, padded on the left.

    Attributes:
        logits: For each sequence's next token, as float32 on the CPU.
    """

    logits: torch.Tensor
    _last_positions: torch.Tensor

    @torch.inference_mode()
    def __init__(self, model: Any, contexts: Sequence[Context], vision: Vision) -> None:
        self._model = model
        self._cache: Any = None
        # transformers renamed this during version 5, and a model ignores a name it does not know.
        takes = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in takes else "past_key_values"
        # The rollouts of a group start alike, so each distinct sequence is computed once.
        distinct = list(dict.fromkeys(contexts))
        width = max(len(one.ids) for one in distinct)
        self._mask = self._tensor(
            [[0] * (width - len(ids)) + [1] * len(ids) for ids, _ in distinct]
        )
        ids = self._tensor([[0] * (width - len(ids)) + list(ids) for ids, _ in distinct])
        inputs, positions = {"input_ids": ids}, (self._mask.cumsum(dim=1) - 1).clamp(min=0)
        if any(one.images for one in distinct):
            if "pixel_values" not in takes:
                raise ValueError(
                    f"transformers loads the model as {type(model).__name__}, for text"
                )
            images = [list(one.images) for one in distinct]
            with vision.lock:
                inputs = model_inputs(ids, self._mask, images, vision.processor, model.device)
            if "image_grid_thw" in inputs:  # Qwen's models place an image's tokens on a grid.
                positions, _ = model.model.get_rope_index(**inputs)
        self._forward(inputs, positions)
        rows = [distinct.index(one) for one in contexts]
        self._keep(rows)
        self.logits = self.logits[rows]

    @torch.inference_mode()
    def advance(self, rows: list[int], tokens: list[int]) -> None:
        """Keeps only these rows, and adds a token to each."""
        self._keep(rows)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self._forward({"input_ids": self._tensor(tokens)[:, None]}, self._last_positions + 1)

    def _keep(self, rows: list[int]) -> None:
        if rows != list(range(len(self._mask))):
            index = self._tensor(rows)
            self._mask = self._mask[index]
            self._last_positions = self._last_positions[..., index, :]
            self._cache.reorder_cache(index)

    def _forward(self, inputs: dict[str, Any], positions: torch.Tensor) -> None:
        output = self._model(
            **inputs | {"attention_mask": self._mask, self._cache_name: self._cache},
            position_ids=positions,
            use_cache=True,
            logits_to_keep=1,
        )
        self._cache, self.logits = output[self._cache_name], output.logits[:, -1].float().cpu()
        self._last_positions = positions[..., -1:]

    def _tensor(self, values: Sequence[Any]) -> torch.Tensor:
        return torch.tensor(values, device=self._model.device)
