"""Holds a sequence's columns against a model's own forward pass."""

import numpy as np
import torch


@torch.inference_mode()
def all_logprobs(model, sequence, temperature=1.0):
    ids = torch.tensor(np.concatenate([sequence.prompt_ids, sequence.response_ids])).long()
    logits = model(ids[None, :-1], logits_to_keep=len(sequence.response_ids)).logits[0]
    return (logits / temperature).log_softmax(-1).numpy()


def top_error(model, sequence, prefix, temperature=1.0):
    """The logprobs must be the model's highest, in order, and those of the ids beside them."""
    sampled = sequence.response_mask == 1
    expected = all_logprobs(model, sequence, temperature)[sampled]
    ids, given = (sequence.columns[f"{prefix}top_{name}"][sampled] for name in ("ids", "logprobs"))
    highest = -np.sort(-expected)[:, : ids.shape[1]]
    return max(abs(given - highest).max(), abs(given - np.take_along_axis(expected, ids, 1)).max())
