"""Lays padded sequences in one row, in which the tokens that they begin alike with stand once.

The rollouts of a group share their prompt, so a model then computes it once for all of them. Each
token keeps its position, and attends only to the tokens before it in its own sequences.
"""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from rolloutd.client.weights.unwrapping import runnable


class PrefixTree(NamedTuple):
    """Its nodes are in depth-first order, so a node's descendants come right after it."""

    ids: Tensor
    positions: Tensor
    last_descendants: Tensor
    nodes: Tensor  # For each of the padded tokens. Those of the padding mean nothing.

    @classmethod
    def of(cls, input_ids: Tensor, attention_mask: Tensor) -> Self:
        """The padding is on the right."""
        rows, row_of = input_ids.where(attention_mask != 0, -1).unique(dim=0, return_inverse=True)
        is_token = rows >= 0
        # The rows are sorted, so each shares the most with the one before it.
        is_shared = pad((rows[1:] == rows[:-1]).cumprod(1), (0, 0, 1, 0)).bool()
        is_new = is_token & ~is_shared
        numbers = is_new.flatten().cumsum(0).view_as(rows) - 1
        nodes = numbers.where(is_new, 0).cummax(0).values
        leaves = numbers[:, -1:].expand_as(rows)
        ids = rows[is_new]
        last = torch.zeros_like(ids).scatter_reduce(0, nodes[is_token], leaves[is_token], "amax")
        return cls(ids, is_new.nonzero()[:, 1], last, nodes[row_of])

    def saves_work(self, hidden_size: int) -> bool:
        """The tree has fewer tokens, but attention under a mask pairs each with all the others."""
        per_token = 6 * hidden_size  # A layer's matrices cost as much as so many such pairs.
        size, width = len(self.ids), self.nodes.shape[1]
        return size * (per_token + size) < 0.8 * self.nodes.numel() * (per_token + width)

    def model_inputs(self) -> dict[str, Any]:
        places = torch.arange(len(self.ids), device=self.ids.device)
        sees = (places <= places[:, None]) & (places[:, None] <= self.last_descendants)
        return {
            "input_ids": self.ids[None],
            "position_ids": self.positions[None],
            "attention_mask": sees[None, None],
        }

    def padded(self, states: Tensor) -> Tensor:
        """From [1, nodes, ...] to [sequences, longest, ...]."""
        # Unlike that of plain indexing, this gradient is summed in a fixed order on a CPU.
        taken = states[0].index_select(0, self.nodes.flatten())
        return taken.view(*self.nodes.shape, *states.shape[2:])


def takes_any_mask(model: Any) -> bool:
    """Whether its config says that it uses torch's own attention, with no window."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    has_window = kinds - {"full_attention"} if kinds else getattr(config, "sliding_window", None)
    is_plain: bool = config._attn_implementation == "sdpa" and model.is_backend_compatible()
    return is_plain and not has_window


@torch.no_grad()
def can_share_prefixes(model: Any) -> bool:
    """Whether `score` may be given `share_prefixes`. Under FSDP2, every rank calls this.

    It tries the model, since a recurrent layer or a convolution would mix sequences with no error.
    """
    if not takes_any_mask(inner := runnable(model)):
        return False

    def logits(*branches: list[int]) -> Tensor:
        """Of the last branch."""
        ids = torch.tensor([[10, 11, *own] for own in branches], device=inner.device)
        tree = PrefixTree.of(ids, torch.ones_like(ids))
        return tree.padded(model(**tree.model_inputs(), use_cache=False).logits)[-1].float()

    def gap(one: Tensor, other: Tensor) -> float:
        return float((one - other).abs().max())

    own = [40, 41, 42, 43]
    beside = logits([20, 21, 22, 23], own)
    leaked = gap(beside, logits([30, 31, 32, 33], own))
    # Another shape rounds in another way, so that gap is not 0.
    moved, scale = gap(beside, logits(own)), gap(beside[-1], beside[-2])
    return leaked < scale / 1000 and moved < scale / 10
