"""Policy losses, as plain functions of torch tensors. It needs torch.

Each takes a micro-batch, `part`, padded or packed, after `to_torch`. Every per-token tensor here is
shaped like `part.input_ids`, and its entry t is about token t. Entries with mask 0 are never read.

A loss and its metrics are the micro-batch's share of the step's. Their sum over all micro-batches
and ranks is the same however the batch is split.
"""

from rolloutd.losses.policy import Loss, Options, cispo, dapo, grpo, gspo, importance_weights
from rolloutd.losses.prefix_tree import can_share_prefixes
from rolloutd.losses.scoring import Scores, score, score_hidden

__all__ = [
    "Loss",
    "Options",
    "Scores",
    "can_share_prefixes",
    "cispo",
    "dapo",
    "grpo",
    "gspo",
    "importance_weights",
    "score",
    "score_hidden",
]
