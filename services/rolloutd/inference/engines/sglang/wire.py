"""The bodies of SGLang's HTTP API, as far as rolloutd uses them. They suit 0.5.23 and 1.0.

A seed has a cost: SGLang then uses a sampler that it compiles on first use, and that works in
float64 over the whole vocabulary. With top-p or top-k, it uses a still slower one.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
import numpy as np

from rolloutd.core import limits
from rolloutd.core.images import data_uri
from rolloutd.core.ragged import Ragged
from rolloutd.inference.engines.base import (
    CHUNK_TOKENS,
    Chunk,
    EngineError,
    Request,
    ServerInfo,
    Top,
)
from rolloutd.inference.engines.labels import version_of
from rolloutd.inference.engines.replies import NEVER, error_for, read, streams

_CUMULATIVE_EVENTS = 16
_DEFAULT_MAX_RUNNING = 256


class _FinishReason(msgspec.Struct):
    type: Literal["stop", "length", "abort"]
    message: str | None = None
    status_code: int | None = None


class _Span(msgspec.Struct, gc=False):
    version: str


class _Logprob(msgspec.Struct, array_like=True, gc=False):
    logprob: float
    token_id: int


class _Score(msgspec.Struct, array_like=True, gc=False):
    logprob: float | None  # Null for the first id, and in place of a number that is not finite.
    token_id: int


class _Meta(msgspec.Struct):
    finish_reason: _FinishReason | None = None
    # A request aborted in the queue comes back without most of these.
    completion_tokens: int = 0
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    weight_version: str = ""
    weight_versions: list[_Span] | None = None
    output_token_logprobs: list[_Logprob] | None = None
    input_token_logprobs: list[_Score] | None = None
    output_top_logprobs: list[list[_Score] | None] | None = None
    input_top_logprobs: list[list[_Score] | None] | None = None
    output_token_sampling_mask: list[list[int]] = []
    output_token_sampling_logprobs: list[float] = []
    routed_experts: bytes | None = None


class _Refusal(msgspec.Struct):
    message: str = ""
    code: int | None = None


class _Reply(msgspec.Struct):
    """A whole reply, or one event of a stream."""

    meta_info: _Meta = msgspec.field(default_factory=_Meta)
    output_ids: list[int] | None = None
    error: _Refusal | None = None


class ModelInfo(msgspec.Struct):
    weight_version: str
    model_path: str = ""


class Texts(msgspec.Struct):
    text: list[str]


class Checksum(msgspec.Struct):
    per_engine_checksum: str = ""


class _SchedulerState(msgspec.Struct):
    effective_max_running_requests_per_dp: int = 0


class ServerSettings(msgspec.Struct):
    max_req_input_len: int
    model_path: str = ""  # As at start-up.
    speculative_algorithm: str | None = None
    speculative_draft_model_path: str | None = None
    sampling_mask_max_tokens: int = 0
    max_running_requests: int | None = None
    max_total_num_tokens: int = 0  # Of each data-parallel rank.
    disable_radix_cache: bool = False
    incremental_streaming_output: bool = False
    enable_memory_saver: bool = False
    enable_lora: bool | None = None
    lora_target_modules: list[str] | None = None
    tp_size: int = 1
    pp_size: int = 1
    dp_size: int = 1  # Whole replicas.
    attn_dp_size: int = 1
    internal_states: list[_SchedulerState] = []

    def info(self, version: str) -> ServerInfo:
        effective = sum(s.effective_max_running_requests_per_dp for s in self.internal_states)
        dp_ranks = self.dp_size * self.attn_dp_size
        return ServerInfo(
            version,
            # One more than the longest input, so that a response can be continued at any length.
            max_length=self.max_req_input_len + 1,
            max_running=effective or self.max_running_requests or _DEFAULT_MAX_RUNNING,
            ranks=self.tp_size,
            release_obstacle=""
            if self.enable_memory_saver
            else "was not started with --enable-memory-saver",
            broadcast_obstacle=self.broadcast_obstacle,
            cache_tokens=0 if self.disable_radix_cache else self.max_total_num_tokens * dp_ranks,
            folder_obstacle=self.folder_obstacle,
            dp_ranks=dp_ranks,
            started_with=self.model_path,
            mask_obstacle=self.mask_obstacle,
        )

    @property
    def mask_obstacle(self) -> str:
        if self.speculative_algorithm:
            return "decodes speculatively (--speculative-algorithm)"
        if self.sampling_mask_max_tokens < limits.LIST_NUMBERS:
            return f"needs an SGLang that has --sampling-mask-max-tokens {limits.LIST_NUMBERS}"
        return ""

    @property
    def folder_obstacle(self) -> str:
        if self.speculative_draft_model_path in (None, self.model_path):
            return ""
        return "has a separate draft model, into which SGLang would load the folder too"

    @property
    def broadcast_obstacle(self) -> str:
        if self.pp_size > 1:  # Each stage would take the same ranks.
            return "has pipeline stages (--pp-size), which SGLang cannot broadcast to"
        if self.dp_size > 1:
            return "has replicas (--dp-size), which SGLang cannot broadcast to"
        return ""

    @property
    def adapter_obstacle(self) -> str:
        if not self.enable_lora:
            return "was not started with --enable-lora"
        if self.dp_size > 1:
            return "cannot load an adapter into replicas (--dp-size)"
        return ""


def chunk_tokens(request: Request, *, incremental: bool) -> int:
    """Unless a stream is incremental, each event repeats all tokens, so events must be few."""
    if not streams(request):
        return request.max_new_tokens
    return max(CHUNK_TOKENS, 0 if incremental else request.max_new_tokens // _CUMULATIVE_EVENTS)


def encode_request(request: Request, *, incremental: bool, adapter: str | None = None) -> bytes:
    sampling = request.sampling
    body: dict[str, Any] = {
        "rid": request.request_id,
        "input_ids": request.collapsed_ids or request.input_ids,
        "return_logprob": True,
        "sampling_params": {
            "max_new_tokens": request.max_new_tokens,
            "min_new_tokens": request.min_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "frequency_penalty": sampling.frequency_penalty,
            "presence_penalty": sampling.presence_penalty,
            "stop": sampling.stop,
            "stop_token_ids": sampling.stop_token_ids,
            "sampling_seed": request.seed,
        },
    }
    if sampling.top_logprobs:
        body["top_logprobs_num"] = sampling.top_logprobs
    if sampling.keep_mask:
        body["return_sampling_mask"] = True
    if request.images:
        body["image_data"] = list(map(data_uri, request.images))
    if request.banned_ids:
        body["sampling_params"]["logit_bias"] = dict.fromkeys(map(str, request.banned_ids), NEVER)
    if request.cache_salt:
        body["cache_salt"] = request.cache_salt
    if request.dp_rank is not None:
        body["routed_dp_rank"] = request.dp_rank
    if adapter:
        body["lora_path"] = adapter
    if streams(request):
        body["stream"] = True
        body["sampling_params"]["stream_interval"] = chunk_tokens(request, incremental=incremental)
    if request.experts_from is not None:
        body |= {"return_routed_experts": True, "routed_experts_start_len": request.experts_from}
    return msgspec.json.encode(body)


def decode_reply(
    body: bytes | bytearray, taken: int, top_k: int = 0, masked: bool = False
) -> Chunk:
    """What a reply or an event holds beyond the request's first `taken` tokens.

    An event may repeat earlier tokens, but it always ends with the newest and gives their total.
    """
    reply = read(body, _Reply)
    meta = reply.meta_info
    if len(meta.routed_experts or b"") % 4:
        raise EngineError("SGLang's routed experts are cut short")
    experts = np.frombuffer(meta.routed_experts, np.int32) if meta.routed_experts else None
    if reply.error:
        raise error_for("SGLang", reply.error.code or 400, reply.error.message)
    reason = meta.finish_reason
    if reason and reason.status_code:
        raise error_for("SGLang", reason.status_code, reason.message or "")

    finish, count = reason.type if reason else None, meta.completion_tokens - taken
    if count <= 0:
        return Chunk(finish)
    ids, scored = (reply.output_ids or [])[-count:], (meta.output_token_logprobs or [])[-count:]
    top = _top((meta.output_top_logprobs or [])[-count:], count, top_k) if top_k else None
    kept, within = meta.output_token_sampling_mask, meta.output_token_sampling_logprobs
    lacks_columns = (top_k and not top) or (masked and not count <= len(kept) == len(within))
    if len(ids) < count or [entry.token_id for entry in scored] != ids or lacks_columns:
        if finish == "abort":
            return Chunk("abort")  # Tokens without their logprobs cannot be trained on.
        raise EngineError("SGLang's logprobs do not match its tokens")
    labels = meta.weight_version, *[span.version for span in meta.weight_versions or ()]
    logprobs = within[-count:] if masked else [entry.logprob for entry in scored]
    versions, counts = frozenset(map(version_of, labels)), (meta.cached_tokens, meta.prompt_tokens)
    mask = Ragged.of_ids(kept[-count:]) if masked else None
    return Chunk(finish, ids, logprobs, versions, experts, top, *counts, mask=mask)


def encode_scoring(
    ids: Sequence[int], adapter: str | None = None, *, start: int = 1, top_k: int = 0
) -> bytes:
    """Asks for the logprobs of the ids from `start` on. SGLang's first entry is always null."""
    body = {
        "input_ids": list(ids),
        "sampling_params": {"max_new_tokens": 0, "temperature": 0},
        "return_logprob": True,
        "logprob_start_len": start - 1,
        "top_logprobs_num": top_k,
        "lora_path": adapter,
    }
    return msgspec.json.encode(body)


def decode_scores(
    body: bytes, ids: Sequence[int], *, start: int = 1, top_k: int = 0
) -> tuple[list[float], Top | None]:
    """The logprobs are empty if the server does not score."""
    meta = read(body, _Reply).meta_info
    scored = meta.input_token_logprobs or []
    was_aborted = meta.finish_reason and meta.finish_reason.type == "abort"
    # SGLang scores the vocabulary's last id like any other, but names it 0 in the reply.
    sent, largest = list(ids[start - 1 :]), max(ids)
    named = [entry.token_id for entry in scored]
    is_faithful = named in ([], sent, [0 if token == largest else token for token in sent])
    if was_aborted or not is_faithful:
        raise EngineError("SGLang did not score the ids that it was sent")
    logprobs = [math.nan if entry.logprob is None else entry.logprob for entry in scored[1:]]
    return logprobs, _top((meta.input_top_logprobs or [])[1:], len(ids) - start, top_k)


def _top(rows: list[list[_Score] | None], count: int, k: int) -> Top | None:
    """Gives None unless there are `count` rows of `k` entries."""
    whole = [row for row in rows if row and len(row) == k]
    if len(whole) != count:
        return None
    logprobs: list[list[Any]] = [[entry.logprob for entry in row] for row in whole]
    return Top.of([[entry.token_id for entry in row] for row in whole], logprobs)
