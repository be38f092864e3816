"""The losses. They differ in the ratio, in how they clip it, and in what they average over."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypedDict, Unpack

import torch
from torch import Tensor

from rolloutd.client.tensors import Tensors
from rolloutd.errors import InvalidRequest

# exp overflows at 89, and the gradient of a clipped infinity is NaN and not 0.
_LARGEST_LOG_RATIO = 20.0


class Loss(NamedTuple):
    """A micro-batch's share of the step's loss and metrics.

    Attributes:
        value: Call `backward` on it. DDP and FSDP average the ranks' gradients, so under them
            first multiply it by the number of ranks.
        metrics: Scalars with no gradient. Summed over micro-batches and ranks, they give `loss`,
            and these means over the step's trainable tokens: `clipped_share`; `sampler_gap`, the
            absolute difference between the sampler's logprob and the trainer's (`proximal`, if
            given); and `entropy`, `kl` and `importance_weight`, if their inputs were given.
    """

    value: Tensor
    metrics: dict[str, Tensor]


class Options(TypedDict, total=False):
    """What every loss takes. None of these tensors gets a gradient.

    Attributes:
        entropy: Of each token's distribution. It is only reported.
        proximal: The trainer's own logprobs from before its first update on this batch. The ratio
            is against these. If unset, it is against the sampler's, `part.old_logprobs`.
        weights: A factor on each token's policy term, from `importance_weights`.
        reference: The logprobs of the model that the KL term holds the policy close to.
        kl_weight: The factor on the KL term. It is 0 if unset.
        kl_corrected: Multiply the KL estimate k3 by the token's ratio, so that its gradient is that
            of KL(policy, reference), as in arXiv:2512.02556. If unset it is true. False gives the
            plain k3 of the GRPO paper.
    """

    entropy: Tensor | None
    proximal: Tensor | None
    weights: Tensor | None
    reference: Tensor | None
    kl_weight: float
    kl_corrected: bool


def grpo(
    logprobs: Tensor,
    part: Tensors,
    *,
    clip: tuple[float, float] = (0.2, 0.2),
    **options: Unpack[Options],
) -> Loss:
    """A clipped ratio for each token. Every rollout counts the same (arXiv:2402.03300).

    Args:
        logprobs: The policy's, with their gradient, as from `score`.
        part: A micro-batch with advantages.
        clip: How far the ratio may go below 1, and above 1.
        **options: See `Options`.

    Raises:
        InvalidRequest: A tensor has the wrong shape, or `part` has no advantages or no totals.
    """
    terms = _Terms(logprobs, part, **options)
    return terms.loss(*_clipped(terms.ratio, terms.advantages, clip), by_rollout=True)


def dapo(
    logprobs: Tensor,
    part: Tensors,
    *,
    clip: tuple[float, float] = (0.2, 0.28),
    **options: Unpack[Options],
) -> Loss:
    """As `grpo`, but every token counts the same, and more room is above 1 (arXiv:2503.14476)."""
    terms = _Terms(logprobs, part, **options)
    return terms.loss(*_clipped(terms.ratio, terms.advantages, clip), by_rollout=False)


def gspo(
    logprobs: Tensor,
    part: Tensors,
    *,
    clip: tuple[float, float] = (3e-4, 4e-4),
    **options: Unpack[Options],
) -> Loss:
    """As `grpo`, but a sequence has one ratio, its tokens' geometric mean (arXiv:2507.18071).

    It has one importance weight too, its tokens' mean. Each sequence of a rollout has its own
    ratio, as they may lie in different micro-batches. Advantages that differ within a sequence give
    the paper's GSPO-token. The clip is so narrow that stale sequences need `proximal`.
    """
    terms = _Terms(logprobs, part, **options)
    lengths = _sequence_sums(terms.mask.float(), part).clamp(min=1)
    fixed = terms.log_ratio.detach()
    ratio = _exp(_sequence_sums(fixed, part) / lengths + (terms.log_ratio - fixed))
    if terms.weights is not None:
        terms.weights = _sequence_sums(terms.weights, part) / lengths
    return terms.loss(*_clipped(ratio, terms.advantages, clip), by_rollout=True)


def cispo(
    logprobs: Tensor,
    part: Tensors,
    *,
    clip: tuple[float, float] = (1.0, 4.0),
    **options: Unpack[Options],
) -> Loss:
    """As `dapo`, but the clipped ratio is a weight, so no gradient is lost (arXiv:2506.13585).

    By default the weight is between 0 and 5.
    """
    terms = _Terms(logprobs, part, **options)
    weight = terms.ratio.detach().clamp(*_bounds(clip))
    gain = weight * terms.advantages * terms.logprobs
    return terms.loss(gain, weight != terms.ratio, by_rollout=False)


def importance_weights(
    proximal: Tensor,
    part: Tensors,
    *,
    per: Literal["token", "sequence"] = "token",
    outside: Literal["truncate", "mask"] = "truncate",
    bounds: tuple[float, float] = (0.0, 2.0),
) -> Tensor:
    """The trainer's probability over the sampler's, for the `weights` of a loss.

    Args:
        proximal: As the loss gets it.
        part: The micro-batch.
        per: With "sequence", each token gets the product over its sequence's trainable tokens.
        outside: A weight outside `bounds` becomes the nearer bound, or 0.
        bounds: The least and the largest weight.
    """
    if per not in ("token", "sequence") or outside not in ("truncate", "mask"):
        raise InvalidRequest(
            f"per is token or sequence, and outside is truncate or mask, not {per!r}, {outside!r}"
        )
    low, high = bounds
    if not 0 <= low <= 1 <= high:
        raise InvalidRequest(f"bounds must have 0 <= least <= 1 <= largest, not {bounds}")
    own = _trainable("proximal", proximal.detach(), part)
    gap = own - _sampled(part, own)
    weights = _exp(_sequence_sums(gap, part) if per == "sequence" else gap)
    if outside == "mask":
        return weights.masked_fill((weights < low) | (weights > high), 0)
    return weights.clamp(low, high)


@dataclass
class _Terms:
    """What all losses share. Its tensors are finite wherever the mask is 0."""

    logprobs: Tensor
    part: Tensors
    entropy: Tensor | None = None
    proximal: Tensor | None = None
    weights: Tensor | None = None
    reference: Tensor | None = None
    kl_weight: float = 0.0
    kl_corrected: bool = True

    def __post_init__(self) -> None:
        part = self.part
        if part.advantages is None:
            raise InvalidRequest("a loss needs advantages, and these tensors were made with none")
        if part.step_tokens is None or part.step_rollouts is None:
            raise InvalidRequest(
                "this shard has changed, so no rank knows the step's totals. Sum them over the "
                "ranks, and set them with dataclasses.replace(part, step_tokens=, step_rollouts=)."
            )
        if self.weights is not None and self.proximal is None:
            raise InvalidRequest(
                "weights need proximal=. Without it the ratio is against the sampler, and the gap "
                "would be corrected twice."
            )
        if not self.kl_weight >= 0 or (self.kl_weight and self.reference is None):
            raise InvalidRequest("kl_weight must be 0, or above 0 and with reference=")
        self.step_tokens, self.step_rollouts = max(1, part.step_tokens), max(1, part.step_rollouts)
        self.logprobs = _trainable("logprobs", self.logprobs, part)
        for name in "entropy", "proximal", "weights", "reference":
            if (given := getattr(self, name)) is not None:
                setattr(self, name, _trainable(name, given.detach(), part))
        self.mask: Tensor = part.loss_mask != 0
        self.advantages = _trainable("advantages", part.advantages, part)
        before = self.logprobs.detach() if self.proximal is None else self.proximal
        self.sampled = _sampled(part, before)
        self.log_ratio = self.logprobs - (self.sampled if self.proximal is None else self.proximal)
        self.ratio = _exp(self.log_ratio)

    def loss(self, gain: Tensor, clipped: Tensor, *, by_rollout: bool) -> Loss:
        each = -gain if self.weights is None else -gain * self.weights
        kl = None
        if self.reference is not None:
            gap = (self.reference - self.logprobs).clamp(max=_LARGEST_LOG_RATIO)
            kl = (gap.expm1() - gap) * (self.ratio if self.kl_corrected else 1)
            each = each + self.kl_weight * kl
        if by_rollout:
            each = each / _on_tokens(self.part.rollout_tokens.clamp(min=1), self.part)
        value = each.sum() / (self.step_rollouts if by_rollout else self.step_tokens)

        own = self.logprobs if self.proximal is None else self.proximal
        of_tokens = {
            "clipped_share": clipped,
            "sampler_gap": (own - self.sampled).abs(),
            "entropy": self.entropy,
            "kl": kl,
            "importance_weight": self.weights,
        }
        means = {
            name: (values.detach() * self.mask).sum() / self.step_tokens
            for name, values in of_tokens.items()
            if values is not None
        }
        return Loss(value, {"loss": value.detach(), **means})


def _clipped(ratio: Tensor, advantages: Tensor, clip: tuple[float, float]) -> tuple[Tensor, Tensor]:
    """PPO's gain, and where the clip has taken its gradient."""
    free, held = ratio * advantages, ratio.clamp(*_bounds(clip)) * advantages
    return torch.where(held < free, held, free), held < free


def _bounds(clip: tuple[float, float]) -> tuple[float, float]:
    if not (isinstance(clip, tuple | list) and len(clip) == 2 and all(own >= 0 for own in clip)):
        raise InvalidRequest(f"clip is two distances from 1, such as (0.2, 0.28), not {clip!r}")
    return 1 - clip[0], 1 + clip[1]


def _exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=_LARGEST_LOG_RATIO).exp()


def _sampled(part: Tensors, own: Tensor) -> Tensor:
    """A token that was put as text has no sampler. It counts as if the trainer had sampled it."""
    sampled = _trainable("old_logprobs", part.old_logprobs, part)
    return torch.where((part.model_steps < 0) & sampled.isnan(), own, sampled)


def _trainable(name: str, values: Tensor, part: Tensors) -> Tensor:
    """In float32 at least, and 0 where the mask is. Multiplying by the mask would keep a NaN."""
    if not torch.is_tensor(part.loss_mask):
        raise InvalidRequest("a loss takes torch tensors: call part.to_torch(device)")
    if values.shape != part.loss_mask.shape:
        raise InvalidRequest(
            f"{name} must be shaped like input_ids, {tuple(part.loss_mask.shape)}, not "
            f"{tuple(values.shape)}. Entry t comes from the logits at t - 1."
        )
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    return wide.masked_fill(part.loss_mask == 0, 0)


def _sequence_sums(values: Tensor, part: Tensors) -> Tensor:
    """Gives each token the sum over its sequence."""
    if part.cu_seqlens is None:
        return values.sum(-1, keepdim=True).expand_as(values)
    # Unlike `index_add`, this adds in a fixed order on a GPU, so that a run can be repeated.
    return _on_tokens(torch.segment_reduce(values[0], "sum", offsets=part.cu_seqlens), part)


def _on_tokens(values: Tensor, part: Tensors) -> Tensor:
    """Gives each token the value of its sequence."""
    if part.cu_seqlens is None:
        return values[:, None].expand(part.loss_mask.shape)
    size = part.loss_mask.numel()
    return values.repeat_interleave(part.cu_seqlens.diff(), output_size=size)[None]
