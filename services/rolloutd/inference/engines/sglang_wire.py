"""The bodies of SGLang's HTTP API, as far as rolloutd uses them. They suit 0.5.23 and 1.0."""

import base64
import binascii
from typing import Any, Literal

import msgspec
import numpy as np

from rolloutd.inference.engines.base import (
    Completion,
    ContextFull,
    EngineError,
    QueueFull,
    Refused,
    Request,
)


class _FinishReason(msgspec.Struct):
    type: Literal["stop", "length", "abort"]
    message: str | None = None
    status_code: int | None = None


class _Span(msgspec.Struct):
    version: str


class _Logprob(msgspec.Struct, array_like=True, gc=False):
    logprob: float
    token_id: int


class _Meta(msgspec.Struct):
    finish_reason: _FinishReason
    # A request aborted in the queue comes back without most of these.
    weight_version: str = ""
    weight_versions: list[_Span] | None = None
    output_token_logprobs: list[_Logprob] | None = None
    routed_experts: str | None = None


class _Reply(msgspec.Struct):
    meta_info: _Meta
    output_ids: list[int] | None = None


class ModelInfo(msgspec.Struct):
    weight_version: str


class _SchedulerState(msgspec.Struct):
    effective_max_running_requests_per_dp: int = 0


class ServerSettings(msgspec.Struct):
    max_req_input_len: int
    max_running_requests: int | None = None
    internal_states: list[_SchedulerState] = []

    @property
    def max_running(self) -> int | None:
        effective = sum(s.effective_max_running_requests_per_dp for s in self.internal_states)
        return effective or self.max_running_requests


_decode_reply = msgspec.json.Decoder(_Reply).decode


def encode_request(request: Request) -> bytes:
    sampling = request.sampling
    body: dict[str, Any] = {
        "rid": request.request_id,
        "input_ids": request.input_ids,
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
    if request.experts_from is not None:
        body |= {"return_routed_experts": True, "routed_experts_start_len": request.experts_from}
    return msgspec.json.encode(body)


def decode_reply(body: bytes) -> Completion:
    try:
        reply = _decode_reply(body)
        meta = reply.meta_info
        experts = np.frombuffer(base64.b64decode(meta.routed_experts or ""), np.int32)
    except (msgspec.DecodeError, binascii.Error, ValueError) as error:
        raise EngineError(f"cannot read SGLang's reply: {error}") from None
    finish, ids, scored = (
        meta.finish_reason,
        reply.output_ids or [],
        meta.output_token_logprobs or [],
    )
    if finish.status_code:
        raise error_for(finish.status_code, finish.message or "")
    if [entry.token_id for entry in scored] != ids:
        if finish.type == "abort":
            return Completion("abort")  # Tokens without their logprobs cannot be trained on.
        raise EngineError("SGLang's logprobs do not match its tokens")
    return Completion(
        finish=finish.type,
        ids=ids,
        logprobs=[entry.logprob for entry in scored],
        versions=frozenset([meta.weight_version, *(s.version for s in meta.weight_versions or ())]),
        experts=experts if experts.size else None,
    )


def error_for(status: int, message: str) -> EngineError:
    text = f"SGLang answered {status}: {message}"
    if status in (401, 403):
        return Refused(f"{text} (check inference.admin_api_key and inference.api_key)")
    if status == 400 and "context length" in message:
        return ContextFull(text)
    if status == 503:
        return QueueFull(text)
    return Refused(text) if 400 <= status < 500 else EngineError(text)


def error_message(body: bytes) -> str:
    """SGLang has five shapes of error body, and plain text."""
    try:
        found = msgspec.json.decode(body)
    except msgspec.DecodeError:
        found = body.decode(errors="replace")
    for key in ("error", "message", "detail"):
        if isinstance(found, dict):
            found = found.get(key, found)
    return " ".join(str(found).split())[:500]
