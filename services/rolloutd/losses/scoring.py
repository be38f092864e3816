"""The trainable tokens' logprobs and entropy, from the logits of one chunk of tokens at a time.

A chunk's logits are dropped after the forward pass, and made again for the backward pass.

They are over the ids that the engine could have sampled: a token's sampling mask if it has one, and
never the tokens that stand for images.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rolloutd.client.tensors import Tensors
from rolloutd.client.weights.unwrapping import runnable
from rolloutd.core.columns import SAMPLING_MASK
from rolloutd.errors import InvalidRequest
from rolloutd.losses.prefix_tree import PrefixTree, takes_any_mask
from rolloutd.model.vision import media_ids

_GREEDY_BELOW = 1e-6  # There, the engines report logprobs at temperature 1.


class Scores(NamedTuple):
    """In float32, shaped like `input_ids`, and 0 where the mask is. `entropy` has no gradient."""

    logprobs: Tensor
    entropy: Tensor


def score(
    model: Any,
    part: Tensors,
    *,
    temperature: float | list[float],
    processor: Any = None,
    chunk_tokens: int = 512,
    share_prefixes: bool = False,
) -> Scores:
    """Runs a transformers model on a micro-batch.

    A token with a `sampling_mask` is scored over those ids alone, as its `old_logprobs` are.

    Args:
        model: Plain or peft, also under DDP or FSDP2. Compile its layers, and not the whole. For a
            packed `part`, it must keep sequences apart by their `position_ids`.
        part: After `to_torch`.
        temperature: The task's, or one for each sequence if the tasks' differ.
        processor: The model's own. Only a `part` with images needs it.
        chunk_tokens: How many tokens' logits exist at once.
        share_prefixes: Computes once the tokens that sequences of a padded `part` begin alike with,
            if that saves work. Set it only if `can_share_prefixes(model)`.

    Raises:
        InvalidRequest: The model does more to its head's output than scale or cap it as Gemma,
            Granite and Cohere do. Use `score_hidden` for it. Or its attention rules out
            `share_prefixes`.
    """
    inner = runnable(model)
    head, config = inner.get_output_embeddings(), inner.config.get_text_config()
    found: dict[str, Any] = {}
    inputs, tree = _inputs(part, processor), None
    if share_prefixes and not takes_any_mask(inner):
        raise InvalidRequest(
            "share_prefixes needs sdpa attention with no window; ask can_share_prefixes(model)"
        )
    if share_prefixes and part.cu_seqlens is None and not any(part.images):
        whole = PrefixTree.of(part.input_ids, part.attention_mask)
        if whole.saves_work(config.hidden_size):
            inputs, tree = whole.model_inputs(), whole

    # The work is done inside the head's call, and the scores leave as the output of the head and of
    # the model. FSDP2 gathers weights, and DDP finds the used ones, only along that way.
    def before_head(_: Any, states: tuple[Tensor]) -> Tensor:
        found["scores"] = score_hidden(
            tree.padded(states[0]) if tree else states[0],
            lambda chunk: _finished(head.forward(chunk), config),
            part,
            temperature=temperature,
            chunk_tokens=chunk_tokens,
            banned_ids=media_ids(inner.config.to_dict()),
        )
        return states[0][:1, :1]  # The model goes on with one token, which shows what it does.

    def leave_head(_: Any, __: Any, logits: Tensor) -> tuple[Tensor, Tensor]:
        found["expected"] = _finished(logits.detach().clone(), config).float()
        return logits, found["scores"].logprobs

    def leave_model(_: Any, __: Any, output: Any) -> Any:
        if not found or not torch.allclose(
            output.logits.float(), found["expected"], rtol=1e-2, atol=1e-4, equal_nan=True
        ):
            raise InvalidRequest(
                f"{type(inner).__name__} changes its head's logits in a way that score does not "
                "know. Give score_hidden the last hidden states and a function to the logits."
            )
        return tuple(found["scores"])

    with ExitStack() as hooks:
        hooks.enter_context(head.register_forward_pre_hook(before_head))
        hooks.enter_context(head.register_forward_hook(leave_head, prepend=True))
        hooks.enter_context(head.register_forward_hook(lambda _, __, both: both[0]))
        hooks.enter_context(inner.register_forward_hook(leave_model, prepend=True))
        return Scores(*model(**inputs, use_cache=False))


def score_hidden(
    hidden: Tensor,
    head: Callable[[Tensor], Tensor],
    part: Tensors,
    *,
    temperature: float | list[float],
    chunk_tokens: int = 512,
    banned_ids: Sequence[int] = (),
) -> Scores:
    """As `score`, for any model.

    Args:
        hidden: The last hidden states, one for each of `part.input_ids`.
        head: From [tokens, hidden] to logits. It is called again in the backward pass.
        part: After `to_torch`.
        temperature: As for `score`.
        chunk_tokens: As for `score`.
        banned_ids: Those that stand for images, video or audio, which no engine samples.
    """
    if hidden.shape[:-1] != part.input_ids.shape:
        raise InvalidRequest(
            f"the hidden states are shaped {tuple(hidden.shape)}, but input_ids "
            f"{tuple(part.input_ids.shape)}"
        )
    if chunk_tokens < 1:
        raise InvalidRequest(f"chunk_tokens must be at least 1, not {chunk_tokens}")

    def of_chunk(
        states: Tensor, ids: Tensor, temperatures: Tensor, counts: Tensor, kept: Tensor
    ) -> tuple[Tensor, Tensor]:
        logits = head(states).float() / temperatures[:, None]
        if len(kept) or banned_ids:
            left_out = (counts > 0)[:, None].repeat(1, logits.shape[1])
            left_out[torch.repeat_interleave(counts, output_size=len(kept)), kept] = False
            left_out[:, list(banned_ids)] = True
            # A producer from outside may have sampled a banned id.
            logits = logits.masked_fill(left_out.scatter_(1, ids[:, None], False), -torch.inf)
        every = logits.log_softmax(-1)
        entropy = torch.special.entr(every.detach().exp()).sum(-1)
        return every.gather(-1, ids[:, None])[:, 0], entropy

    # With no trainable token there is one empty chunk, so every weight still gets a gradient.
    rows, places = at = part.loss_mask.nonzero(as_tuple=True)
    whole = hidden[rows, places - 1], part.input_ids[at], _temperatures(temperature, part, *at)
    split = *(own.split(chunk_tokens) for own in whole), *_masks(part, chunk_tokens)
    chunks = [checkpoint(of_chunk, *own, use_reentrant=False) for own in zip(*split, strict=True)]
    zeros = torch.zeros_like(part.loss_mask, dtype=torch.float32)
    return Scores(*(zeros.index_put(at, torch.cat(own)) for own in zip(*chunks, strict=True)))


def _masks(part: Tensors, chunk_tokens: int) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """For each chunk of trainable tokens: their sampling masks' lengths, and the masks' ids."""
    is_trained = part.loss_mask != 0
    lengths, kept = torch.zeros_like(part.input_ids), part.input_ids.new_zeros(0)
    if (mask := part.columns.get(SAMPLING_MASK)) is not None:
        lengths = mask.lengths
        kept = mask.values[is_trained.flatten().repeat_interleave(lengths.flatten())].int()
    counts = lengths[is_trained].split(chunk_tokens)
    return counts, kept.split(torch.stack([own.sum() for own in counts]).tolist())


def _inputs(part: Tensors, processor: Any) -> dict[str, Any]:
    if not torch.is_tensor(part.input_ids):
        raise InvalidRequest("score takes torch tensors: call part.to_torch(device)")
    if any(part.images):
        if processor is None:
            raise InvalidRequest("these sequences have images, so score needs processor=")
        return part.model_inputs(processor, part.input_ids.device)
    if part.cu_seqlens is None:
        return {"input_ids": part.input_ids, "attention_mask": part.attention_mask}
    return {"input_ids": part.input_ids, "position_ids": part.position_ids}


def _finished(logits: Tensor, config: Any) -> Tensor:
    """What some models do after their head."""
    if scale := getattr(config, "logit_scale", None):
        logits = logits * scale
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = (logits / cap).tanh() * cap
    return logits


def _temperatures(given: Any, part: Tensors, rows: Tensor, places: Tensor) -> Tensor:
    """That of each trainable token."""
    each, count = torch.as_tensor(given, dtype=torch.float32), len(part.rollout_ids)
    if each.shape not in ((), (count,)) or not (each >= 0).all():
        raise InvalidRequest(
            f"temperature is a number from 0, or one for each of the {count} sequences, not "
            f"{given!r:.60}"
        )
    if part.cu_seqlens is not None:
        rows = torch.bucketize(places, part.cu_seqlens[1:], right=True)
    return each.masked_fill(each < _GREEDY_BELOW, 1).to(rows.device).expand(count)[rows]
