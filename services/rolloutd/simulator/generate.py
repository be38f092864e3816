"""`/generate`, `/abort_request` and `/v1/detokenize`."""

import asyncio
import base64
import random
import time
import uuid
from typing import Any

import msgspec
import numpy as np
from aiohttp import web

from rolloutd.simulator.engine import Sequence
from rolloutd.simulator.model import SamplingParams, logprobs_of
from rolloutd.simulator.state import State, json_response

_REMEMBER_ABORT_S = 30
_LARGEST_MASK = 8
_GARBAGE_NATS = 8  # How much less likely each token of plain text is under random weights.


class _Body(msgspec.Struct):
    input_ids: list[int]
    sampling_params: SamplingParams = msgspec.field(default_factory=SamplingParams)
    rid: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex)
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: int = -1
    top_logprobs_num: int = 0
    return_sampling_mask: bool = False
    lora_path: str | None = None
    cache_salt: str = ""
    return_routed_experts: bool = False
    routed_experts_start_len: int = 0
    image_data: list[str] = []


async def generate(state: State, request: web.Request) -> web.StreamResponse:
    faults = state.faults
    try:
        body = msgspec.json.decode(await request.read(), type=_Body)
    except msgspec.DecodeError as error:
        return json_response({"error": str(error)}, 400)
    try:
        body.input_ids = state.model.with_images(body.input_ids, body.image_data)
    except ValueError as error:
        return json_response({"error": {"message": str(error), "code": 400}}, 400)
    if faults.arrival_delay_s:
        await asyncio.sleep(faults.arrival_delay_s)
    if refusal := _refusal(state, body):
        refused = {"error": {"message": refusal[1], "code": refusal[0]}}
        if body.stream:
            return web.Response(body=_event(refused) + _DONE, content_type="text/event-stream")
        return json_response(refused, refusal[0])
    in_vocabulary = 0 <= min(body.input_ids) <= max(body.input_ids) < state.model.vocab_size
    if not in_vocabulary or faults.crash_on_token in body.input_ids:
        state.crashed.set()  # As SGLang does.
        await asyncio.Future()
    only_scores = body.logprob_start_len >= 0 == body.sampling_params.max_new_tokens
    if only_scores and not body.logprob_start_len:  # The weights check is spared the faults.
        return _scores(state, body)
    if faults.fires("hang_requests"):
        await asyncio.Future()
    if faults.fires("drop_requests") and request.transport:
        request.transport.abort()
        return web.Response()
    if faults.fires("fail_requests") or faults.fail_on_token in body.input_ids:
        return json_response({"object": "error", "message": "simulated failure", "code": 500}, 500)
    if only_scores:
        return _scores(state, body)

    sequence = state.open[body.rid] = _sequence(state, body)
    try:
        if state.early_aborts.pop(body.rid, 0) > time.monotonic() or faults.fires("empty_requests"):
            state.engine.abort(sequence)
        await state.admitting.wait()  # A paused server holds new requests where abort_all misses.
        if not sequence.finished.is_set():
            state.engine.add(sequence)
        if body.stream:
            return await _stream(state, request, body, sequence)
        await sequence.finished.wait()
        reply = _reply(state, body, sequence, 0)
    finally:
        del state.open[body.rid]
        if not faults.ignore_disconnects:
            state.engine.abort(sequence)
    if faults.reply_delay_s:
        await asyncio.sleep(faults.reply_delay_s)
    return json_response(reply)


async def abort_request(state: State, request: web.Request) -> web.Response:
    body = await request.json()
    if state.faults.fires("ignore_aborts"):
        return web.Response()
    if body.get("abort_all"):
        state.abort_all()
    elif (rid := body.get("rid")) in state.open:
        state.engine.advance()
        for other, sequence in state.open.items():
            if other.startswith(rid):  # As SGLang does: aborting "s-1" ends "s-10" too.
                state.engine.abort(sequence)
    elif rid:
        now = time.monotonic()
        state.early_aborts = {key: end for key, end in state.early_aborts.items() if end > now}
        state.early_aborts[rid] = now + _REMEMBER_ABORT_S
    return web.Response()


async def detokenize(state: State, request: web.Request) -> web.Response:
    body = await request.json()
    if (highest := max(map(max, body["tokens"]))) >= state.model.vocab_size:
        message = f"Invalid input: token id {highest} is out of vocabulary"
        return json_response({"object": "error", "message": message, "code": 400}, 400)
    special = not body.get("skip_special_tokens", True)
    texts = [state.model.text(np.array(ids), special_tokens=special) for ids in body["tokens"]]
    return json_response({"text": texts})


def _refusal(state: State, body: _Body) -> tuple[int, str] | None:
    settings, params, length = state.settings, body.sampling_params, len(body.input_ids)
    context = f"This model's maximum context length is {settings.context_length} tokens."
    problems = {
        "input_ids cannot be empty.": not length,
        "temperature must be non-negative.": params.temperature < 0,
        "min_new_tokens must be in [0, max_new_tokens].": (
            not 0 <= params.min_new_tokens <= params.max_new_tokens
        ),
        "return_sampling_mask requires a finite top_k.": (
            body.return_sampling_mask and not 1 <= params.top_k <= settings.sampling_mask_max_tokens
        ),
        f"The input is too long. {context}": length > state.max_req_input_len,
        f"Too many tokens were requested. {context}": (
            length + params.max_new_tokens > settings.context_length
        ),
        f"Duplicate request ID detected: {body.rid}": body.rid in state.open,
        f"Got LoRA adapter that has never been loaded: {body.lora_path}": (
            body.lora_path not in (None, *state.engine.adapters)
        ),
    }
    if message := next((message for message, applies in problems.items() if applies), None):
        return 400, message
    queue_limit = settings.max_queued_requests
    if queue_limit is not None and len(state.engine.waiting) >= queue_limit:
        return 503, "The request queue is full."
    return None


def _scores(state: State, body: _Body) -> web.Response:
    ids, weights = body.input_ids, state.engine.weights_with(body.lora_path)
    spoiled_by = _GARBAGE_NATS if weights == "garbage" else 0
    start = body.logprob_start_len + 1
    logprobs = (logprobs_of(ids[start:], start, weights) - spoiled_by).tolist()
    pairs = zip([None, *logprobs], ids[start - 1 :], strict=True)
    scored = [(logprob, token, None) for logprob, token in pairs]
    meta: dict[str, Any] = {
        "finish_reason": {"type": "length", "length": 0},
        "weight_version": state.engine.version,
        "input_token_logprobs": scored if state.settings.scores_prompts or start > 1 else [],
    }
    if body.top_logprobs_num:
        meta["input_top_logprobs"] = [None, *_top(body, ids[start:], logprobs)]
    return json_response({"output_ids": [], "meta_info": meta})


def _top(body: _Body, ids: list[int], logprobs: list[float]) -> list[Any]:
    """Each token is the likeliest, and the ids below it follow, one nat apart."""
    return [
        [(logprob - rank, abs(token - rank), None) for rank in range(body.top_logprobs_num)]
        for token, logprob in zip(ids, logprobs, strict=True)
    ]


def _sequence(state: State, body: _Body) -> Sequence:
    params, faults = body.sampling_params, state.faults
    seed = random.getrandbits(40) if params.sampling_seed is None else params.sampling_seed
    return Sequence(
        rid=body.rid,
        input_ids=np.array(body.input_ids, dtype=np.int64),
        params=params,
        seed=0 if params.temperature == 0 or params.top_k == 1 else seed,
        adapter=body.lora_path,
        cache_salt=body.cache_salt,
        hold_at=faults.hold_next_at.pop(0) if faults.hold_next_at else faults.hold_all_at,
    )


def _reply(state: State, body: _Body, sequence: Sequence, sent: int) -> dict[str, Any]:
    """The reply, or one event of a stream, without the first `sent` tokens."""
    ids, finish = sequence.ids[sent:], sequence.finish_reason
    meta: dict[str, Any] = {
        "id": sequence.rid,
        "finish_reason": finish,
        "weight_version": state.engine.version,  # As SGLang does: the version at the end.
    }
    reply = {"text": state.model.text(np.array(ids)), "output_ids": ids, "meta_info": meta}
    if finish and finish["type"] == "abort" and state.faults.bare_aborts:
        return reply
    meta["completion_tokens"] = len(sequence.ids)
    if body.return_logprob:
        logprobs: list[Any] = sequence.logprobs[sent:]
        if state.faults.null_logprobs:
            logprobs = [None] * len(ids)
        elif error := state.faults.logprob_error:
            logprobs = [logprob + error for logprob in logprobs]
        pairs = zip(logprobs, ids, strict=True)
        meta["output_token_logprobs"] = [(logprob, token, None) for logprob, token in pairs]
        if body.top_logprobs_num:
            meta["output_top_logprobs"] = _top(body, ids, sequence.logprobs[sent:])
    if body.return_sampling_mask:  # A token and the ids below it, which are all as likely.
        sizes = [1 + token % min(body.sampling_params.top_k, _LARGEST_MASK) for token in ids]
        masks = [list(range(last, last - size, -1)) for last, size in zip(ids, sizes, strict=True)]
        meta["output_token_sampling_mask"] = masks
        meta["output_token_sampling_logprobs"] = (-np.log(sizes)).tolist()
    if sequence.cached_tokens is not None:
        meta["prompt_tokens"], meta["cached_tokens"] = len(body.input_ids), sequence.cached_tokens
    if finish and sequence.spans:
        meta["weight_versions"] = sequence.spans
    if finish and sequence.ids and body.return_routed_experts and state.settings.expert_layers:
        whole = np.array(body.input_ids + sequence.ids)
        weights = state.engine.weights_with(body.lora_path)
        rows = state.model.experts(whole, body.routed_experts_start_len, weights)
        meta["routed_experts"] = base64.b64encode(rows.tobytes()).decode()
    return reply


async def _stream(
    state: State, request: web.Request, body: _Body, sequence: Sequence
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    sent, interval = 0, body.sampling_params.stream_interval or 1
    while True:
        await sequence.news.wait()
        sequence.news.clear()
        state.engine.catch_up(sequence)
        skip = sent if state.settings.incremental_streaming_output else 0
        if sequence.finished.is_set():
            break
        if len(sequence.ids) >= (sent + interval if sent else 1):
            sent = len(sequence.ids)
            await response.write(_event(_reply(state, body, sequence, skip)))
    last = _event(_reply(state, body, sequence, skip))
    if state.faults.reply_delay_s:
        await asyncio.sleep(state.faults.reply_delay_s)
    await response.write_eof(last + _DONE)
    return response


def _event(content: Any) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


_DONE = b"data: [DONE]\n\n"
