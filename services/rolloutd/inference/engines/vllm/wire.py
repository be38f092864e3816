"""The bodies of vLLM's HTTP API, as far as rolloutd uses them. They suit 0.36."""

import io
import math
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from rolloutd.core import limits
from rolloutd.core.images import data_uri
from rolloutd.core.ragged import Ragged
from rolloutd.inference.engines.base import CHUNK_TOKENS, Chunk, EngineError, Request, Top
from rolloutd.inference.engines.labels import version_of
from rolloutd.inference.engines.replies import NEVER, error_for, read, streams
from rolloutd.inference.engines.vllm.settings import RAW, ServerSettings

GENERATE = "/inference/v1/generate"
REQUEST_PREFIX = "generate-tokens-"  # An abort without it reports success, and ends nothing.

_NOT_FINITE = -9999.0  # vLLM writes this for minus infinity, and for NaN.


class _Span(msgspec.Struct, gc=False):
    version: str


class _Candidate(msgspec.Struct, gc=False):
    token_id: int
    logprob: float


class _Sampled(_Candidate):
    top_logprobs: list[_Candidate] = []  # The sampled token, whatever its rank, and the likeliest.


class _Logprobs(msgspec.Struct):
    content: list[_Sampled] | None = None


class _Choice(msgspec.Struct):
    finish_reason: Literal["stop", "length", "abort"] | None = None
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    weight_versions: list[_Span] | None = None  # In the last event only.
    routed_experts: bytes | None = None
    sampling_mask: list[list[int]] | None = None


class _Cached(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    prompt_tokens_details: _Cached | None = None


class _Refusal(msgspec.Struct):
    message: str
    code: int


class _Reply(msgspec.Struct):
    """A whole reply, or one event of a stream."""

    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: _Refusal | None = None


class _Score(msgspec.Struct, gc=False):
    logprob: float


class Scored(msgspec.Struct):
    prompt_logprobs: list[dict[int, _Score] | None] | None = None


class Completion(msgspec.Struct):
    choices: tuple[Scored]


class Text(msgspec.Struct):
    prompt: str


class WeightInfo(msgspec.Struct):
    weight_version: str


class Checksums(msgspec.Struct):
    checksums: dict[str, str]


def encode_request(request: Request, server: ServerSettings, adapter: str | None) -> bytes:
    sampling = request.sampling
    temperature, top_k = 0 if sampling.greedy else sampling.temperature, sampling.top_k or 0
    if server.config.model_config.return_sampling_mask:
        # Such a server wants both in every request, even in a trial or a greedy evaluation.
        temperature, top_k = (
            (1, 1) if sampling.greedy else (temperature, top_k or limits.MASK_TOP_K)
        )
    params: dict[str, Any] = {
        "max_tokens": request.max_new_tokens,
        "min_tokens": request.min_new_tokens,
        "temperature": temperature,
        "top_p": sampling.top_p,
        "top_k": top_k,
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
        "seed": request.seed,
        "logprobs": sampling.top_logprobs,
        "stop": sampling.stop,
        "stop_token_ids": sampling.stop_token_ids,
        "detokenize": bool(sampling.stop),
        "skip_special_tokens": False,  # A stop string may be one.
        "spaces_between_special_tokens": False,
        "watermarking": False,
    }
    body: dict[str, Any] = {
        "request_id": request.request_id,
        "token_ids": request.collapsed_ids or request.input_ids,
        "sampling_params": params,
        "model": adapter,
        "cache_salt": request.cache_salt or None,
    }
    if request.images:
        body["content_parts"] = [{"type": "image_url", "url": data_uri(i)} for i in request.images]
    if request.banned_ids:
        params["logit_bias"] = dict.fromkeys(map(str, request.banned_ids), NEVER)
    if server.config.aux_output_config.enable_return_routed_experts:  # Then every reply has them.
        start = request.experts_from
        params["routed_experts_prompt_start"] = len(request.input_ids) if start is None else start
    if streams(request):
        params["stream_interval"] = CHUNK_TOKENS
        usage = {"include_usage": True, "continuous_usage_stats": bool(request.images)}
        body |= {"stream": True, "stream_options": usage}
    return msgspec.json.encode(body)


def decode_reply(body: bytes | bytearray, request: Request) -> Chunk:
    """The event that closes a stream has only the counts of tokens."""
    reply = read(body, _Reply)
    if reply.error:
        raise error_for("vLLM", reply.error.code, reply.error.message)
    choice, usage = reply.choices[0] if reply.choices else _Choice(), reply.usage or _Usage()
    chunk = Chunk(choice.finish_reason, choice.token_ids or [], input_tokens=usage.prompt_tokens)
    chunk.cached_tokens = (usage.prompt_tokens_details or _Cached()).cached_tokens
    if not chunk.ids:
        return chunk
    sampled = (choice.logprobs and choice.logprobs.content) or []
    chunk.logprobs = [entry.logprob for entry in sampled]
    if [entry.token_id for entry in sampled] != chunk.ids or _NOT_FINITE in chunk.logprobs:
        raise EngineError("vLLM's logprobs do not match its tokens, or are not finite")
    chunk.versions = frozenset(version_of(span.version) for span in choice.weight_versions or ())
    if k := request.sampling.top_logprobs:
        rows = [{one.token_id: one.logprob for one in entry.top_logprobs} for entry in sampled]
        chunk.top = _top(rows, k)
    if request.sampling.keep_mask and choice.sampling_mask:
        chunk.mask = Ragged.of_ids(choice.sampling_mask)
    if request.experts_from is not None and choice.routed_experts:
        rows_due = len(request.input_ids) + len(chunk.ids) - 1 - request.experts_from
        chunk.experts = _experts(choice.routed_experts, rows_due)
    return chunk


def scoring(top_k: int = 0) -> dict[str, Any]:
    """vLLM scores only beside a token that it samples. Every server takes these settings."""
    return {"max_tokens": 1, "temperature": 1, "top_k": 1, "prompt_logprobs": top_k}


def decode_scores(
    reply: Scored, ids: Sequence[int], *, start: int = 1, top_k: int = 0
) -> tuple[list[float], Top | None]:
    """For the ids from `start` on."""
    found = (reply.prompt_logprobs or [])[start:]
    rows = [{token: score.logprob for token, score in (row or {}).items()} for row in found]
    try:
        logprobs = [_number(row[token]) for row, token in zip(rows, ids[start:], strict=True)]
    except (KeyError, ValueError):
        raise EngineError("vLLM did not score the ids that it was sent") from None
    if any(logprob > 0 for logprob in logprobs):
        raise EngineError(f"vLLM gives logits; start it with --logprobs-mode {RAW}")
    return logprobs, _top(rows, top_k) if top_k else None


def _number(logprob: float) -> float:
    return -math.inf if logprob == _NOT_FINITE else logprob


def _top(rows: list[dict[int, float]], k: int) -> Top:
    if any(len(row) < k for row in rows):
        raise EngineError(f"vLLM gave fewer than {k} top logprobs")
    best = [sorted(row, key=row.__getitem__, reverse=True)[:k] for row in rows]
    return Top.of(
        best, [[_number(row[i]) for i in ids] for row, ids in zip(rows, best, strict=True)]
    )


def _experts(npy: bytes, rows: int) -> NDArray[np.int32]:
    try:
        experts: NDArray[np.int32] = np.load(io.BytesIO(npy)).astype(np.int32)
    except (ValueError, EOFError) as error:
        raise EngineError(f"vLLM's routed experts are damaged: {error}") from None
    if experts.ndim != 3 or len(experts) != rows:
        raise EngineError(f"vLLM's routed experts have the shape {experts.shape}, not {rows} rows")
    return experts.ravel()
