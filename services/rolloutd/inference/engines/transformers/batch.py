"""Forward passes for the transformers engine."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch


class Batch:
    """Sequences that are decoded together, padded on the left.

    Attributes:
        logits: For each sequence's next token, as float32 on the CPU.
    """

    logits: torch.Tensor

    @torch.inference_mode()
    def __init__(self, model: Any, sequences: Sequence[Sequence[int]]) -> None:
        self._model = model
        self._cache: Any = None
        # transformers renamed this during version 5, and a model ignores a name it does not know.
        takes_cache = "cache" in inspect.signature(model.forward).parameters
        self._cache_name = "cache" if takes_cache else "past_key_values"
        # The rollouts of a group start alike, so each distinct sequence is computed once.
        distinct = list(dict.fromkeys(map(tuple, sequences)))
        width = max(map(len, distinct))
        self._mask = self._tensor([[0] * (width - len(s)) + [1] * len(s) for s in distinct])
        self._forward(self._tensor([[0] * (width - len(s)) + list(s) for s in distinct]))
        rows = [distinct.index(tuple(sequence)) for sequence in sequences]
        self._keep(rows)
        self.logits = self.logits[rows]

    @torch.inference_mode()
    def advance(self, rows: list[int], tokens: list[int]) -> None:
        """Keeps only these rows, and adds a token to each."""
        self._keep(rows)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self._forward(self._tensor(tokens)[:, None])

    def _keep(self, rows: list[int]) -> None:
        if rows != list(range(len(self._mask))):
            index = self._tensor(rows)
            self._mask = self._mask[index]
            self._cache.reorder_cache(index)

    def _forward(self, ids: torch.Tensor) -> None:
        positions = (self._mask.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = self._model(
            input_ids=ids,
            attention_mask=self._mask,
            position_ids=positions,
            use_cache=True,
            logits_to_keep=1,
            **{self._cache_name: self._cache},
        )
        self._cache, self.logits = output[self._cache_name], output.logits[:, -1].float().cpu()

    def _tensor(self, values: Sequence[Any]) -> torch.Tensor:
        return torch.tensor(values, device=self._model.device)
