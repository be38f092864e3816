"""Samples one token."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch

from rolloutd.inference.engines.base import Request


class Pick(NamedTuple):
    token: int
    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]
    mask: list[int]  # Empty unless it is to be kept.


@torch.inference_mode()
def sample(
    logits: torch.Tensor, request: Request, ids: list[int], stop_ids: Collection[int]
) -> Pick:
    """Gives the token after `ids`, and its logprob as `Chunk` defines it."""
    sampling = request.sampling
    logits = logits.double()
    if sampling.frequency_penalty or sampling.presence_penalty:
        response = torch.tensor(ids[request.prompt_length :], dtype=torch.long)
        counts = response.bincount(minlength=len(logits))
        logits -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
    if len(ids) - len(request.input_ids) < request.min_new_tokens:
        logits[list(stop_ids)] = -math.inf
    logits[list(request.banned_ids)] = -math.inf

    logprobs = (logits if sampling.greedy else logits / sampling.temperature).log_softmax(dim=0)
    if logprobs.isnan().any():
        raise FloatingPointError("the model's logits are not finite")
    top, mask = logprobs.topk(sampling.top_logprobs), []
    if sampling.greedy:
        token = int(logprobs.argmax())
    else:
        probs = _truncate(logprobs.exp(), sampling.top_k, sampling.top_p)
        mass = probs.cumsum(dim=0)
        # The draw depends only on the seed and the position, so a break does not change it.
        draw = np.random.default_rng(None if request.seed is None else [request.seed, len(ids)])
        token = int(torch.searchsorted(mass, draw.random() * mass[-1], right=True))
        if sampling.keep_mask:
            mask, logprobs = probs.nonzero()[:, 0].tolist(), (probs / mass[-1]).log()
    return Pick(token, float(logprobs[token]), top.indices.tolist(), top.values.tolist(), mask)


def _truncate(probs: torch.Tensor, top_k: int | None, top_p: float) -> torch.Tensor:
    if top_k is None and top_p == 1:
        return probs
    ranked, order = probs.sort(descending=True)
    kept = ranked.cumsum(dim=0) - ranked < top_p
    kept[top_k or len(kept) :] = False
    return probs.index_fill(0, order[~kept], 0)
