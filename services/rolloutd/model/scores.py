"""The logprobs that a transformers model gives to a sequence. It needs torch."""

from collections.abc import Sequence
from typing import Any

import torch


@torch.no_grad()
def score(model: Any, ids: Sequence[int], device: torch.device | None = None) -> list[float]:
    """For each id but the first, with dropout off. The model is left in the mode it was in."""
    row = torch.tensor([list(ids)], device=device or model.device)
    modes = {module: module.training for module in model.modules()}
    try:
        logits = model.eval()(input_ids=row, use_cache=False).logits[0, :-1]
    finally:
        for module, training in modes.items():
            module.training = training
    logprobs: list[float] = (
        logits.float().log_softmax(-1).gather(-1, row.T[1:].to(logits.device))[:, 0].tolist()
    )
    return logprobs
