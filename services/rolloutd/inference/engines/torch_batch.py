"""Forward passes for the transformers engine."""

import gc
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM


def load_model(path: str, vocab_size: int) -> Any:
    if Path(path).is_absolute() and not Path(path).is_dir():
        raise FileNotFoundError("no such folder")
    on_gpu = torch.cuda.is_available()
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        path,
        dtype="auto" if on_gpu else torch.float32,
        use_safetensors=True,  # Other formats are pickles.
        trust_remote_code=False,
        output_loading_info=True,
    )
    model, report = loaded
    if report["missing_keys"]:  # transformers would fill them with random numbers.
        raise ValueError(f"it lacks {', '.join(sorted(report['missing_keys'])[:3])}")
    if (rows := model.get_input_embeddings().num_embeddings) != vocab_size:
        raise ValueError(f"its vocabulary has {rows} tokens, and the run's has {vocab_size}")
    if on_gpu:
        return model.to("cuda").eval()
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # It may map a file that the trainer overwrites.
    return model.eval()


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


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
