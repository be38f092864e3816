"""The routes that pause the server, change its weights, and describe it."""

import asyncio
import math
import time
import zlib
from pathlib import Path

import msgspec
from aiohttp import web

from rolloutd.simulator.settings import Faults
from rolloutd.simulator.state import State, json_response

_IDLE_CHECK_S = 0.005
_PAUSED_HEALTH_S = 20
_MEMORY_TAGS = ("weights", "kv_cache", "cuda_graph")


async def pause_generation(state: State, request: web.Request) -> web.Response:
    if (await request.json()).get("mode", "abort") != "abort":
        return outcome("The simulator pauses only in the mode abort.")
    state.admitting.clear()
    state.abort_all()
    state.paused = True
    return json_response({"message": "Generation paused successfully.", "status": "ok"})


async def continue_generation(state: State, _: web.Request) -> web.Response:
    state.paused = False
    state.admitting.set()
    return json_response({"message": "Generation continued successfully.", "status": "ok"})


async def flush_cache(state: State, request: web.Request) -> web.Response:
    deadline = time.monotonic() + float(request.query.get("timeout", 0))
    if not await _becomes_idle(state, deadline):
        return web.Response(text="Flush cache failed.\n", status=400)
    state.engine.flush_cache()
    return web.Response(text="Cache flushed.\n")


async def update_weights_from_disk(state: State, request: web.Request) -> web.Response:
    body, engine = await request.json(), state.engine
    path = body["model_path"]
    if path != state.settings.model_path and not _holds_weights(path):
        return outcome(
            f"Failed to get weights iterator: Cannot find any model weights with `{path}`."
        )
    if body.get("abort_all_requests"):
        state.abort_all()
    state.admitting.clear()  # New requests wait behind the update.
    try:
        await _becomes_idle(state, deadline=float("inf"))
        await asyncio.sleep(state.settings.load_s / state.settings.speedup)
        await state.may_update.wait()
    finally:
        if not state.paused:
            state.admitting.set()
    if state.faults.fires("fail_updates"):
        engine.weights = f"half of {path}"
        return outcome("Failed to update weights: simulated failure. Rollback failed.")
    if not state.faults.fires("miss_updates"):
        engine.weights = "garbage" if state.faults.fires("spoil_updates") else path
        state.written_at = _written_at(path)
    if body.get("flush_cache", True):
        engine.flush_cache()
    engine.relabel(body.get("weight_version") or engine.version)
    return outcome(None)


async def update_weight_version(state: State, request: web.Request) -> web.Response:
    body = await request.json()
    if not isinstance(body.get("new_version"), str):
        return outcome("new_version must be a string.")
    if body.get("abort_all_requests", True):
        state.abort_all()
    state.engine.relabel(body["new_version"])
    return outcome(None)


async def weights_checker(state: State, _: web.Request) -> web.Response:
    if not state.settings.gives_checksums:
        return outcome("weight checker has no ComparableWeight for this format")
    checksum = zlib.crc32(f"{state.engine.weights} {state.written_at}".encode())
    return json_response({"success": True, "per_engine_checksum": f"{checksum:08x}"})


async def release_memory(state: State, request: web.Request) -> web.Response:
    """As on a GPU, released weights are lost, and nothing keeps a request from using them."""
    if state.engine.busy:
        return json_response({"error": {"message": "The server must be idle."}}, 400)
    state.released |= set((await request.json()).get("tags") or _MEMORY_TAGS)
    if "weights" in state.released and state.settings.enable_memory_saver:
        state.engine.weights = "garbage"
    return json_response(None)


async def resume_memory(state: State, request: web.Request) -> web.Response:
    if state.faults.fires("fail_restores"):
        return json_response({"error": {"message": "simulated failure: out of memory"}}, 400)
    state.released -= set((await request.json()).get("tags") or _MEMORY_TAGS)
    return json_response(None)


async def open_session(state: State, request: web.Request) -> web.Response:
    body, now = await request.json(), time.monotonic()
    if state.sessions.get(body["session_id"], now) > now:
        message = "Failed to open the session. Check if a session with the same id is still open."
        return json_response({"error": {"message": message}}, 400)
    state.sessions[body["session_id"]] = now + (body.get("timeout") or math.inf)
    return json_response(body["session_id"])


async def close_session(state: State, request: web.Request) -> web.Response:
    state.sessions.pop((await request.json())["session_id"], None)
    return web.Response()


async def health(state: State, _: web.Request) -> web.Response:
    if state.paused:
        await asyncio.sleep(_PAUSED_HEALTH_S / state.settings.speedup)
    return await ready(state, _)


async def ready(state: State, _: web.Request) -> web.Response:
    return web.Response(status=503 if state.paused else 200)


async def model_info(state: State, _: web.Request) -> web.Response:
    return json_response(
        {"model_path": state.engine.weights, "weight_version": state.engine.version}
    )


async def server_info(state: State, _: web.Request) -> web.Response:
    settings = state.settings
    return json_response(
        {
            "version": "simulated",
            "model_path": settings.model_path,
            "context_length": settings.context_length,
            "max_req_input_len": state.max_req_input_len,
            "max_total_num_tokens": settings.max_total_tokens,
            "max_running_requests": settings.max_running_requests,
            "incremental_streaming_output": settings.incremental_streaming_output,
            "enable_memory_saver": settings.enable_memory_saver,
            "enable_lora": settings.enable_lora,
            "sampling_mask_max_tokens": settings.sampling_mask_max_tokens,
            "pp_size": settings.pp_size,
            "dp_size": settings.dp_size,
            "weight_version": "default",  # As SGLang does: the version at start-up.
        }
    )


async def loads(state: State, _: web.Request) -> web.Response:
    engine, settings = state.engine, state.settings
    engine.advance()
    load = {
        "num_running_reqs": len(engine.running),
        "num_waiting_reqs": len(engine.waiting),
        "num_used_tokens": engine.used_tokens,
        "num_total_tokens": engine.used_tokens + sum(one.length for one in engine.waiting),
        "max_total_num_tokens": settings.max_total_tokens,
        "max_running_requests": settings.max_running_requests,
        "token_usage": round(engine.used_tokens / settings.max_total_tokens, 4),
        "recent_cache_hit_rate": 0.0,  # SGLang measures this only under --enable-metrics.
    }
    return json_response({"loads": [load]})


async def set_faults(state: State, request: web.Request) -> web.Response:
    try:
        state.set_faults(msgspec.json.decode(await request.read(), type=Faults))
    except msgspec.DecodeError as error:
        return json_response({"error": str(error)}, 400)
    return json_response(state.faults)


async def stats(state: State, request: web.Request) -> web.Response:
    engine = state.engine
    engine.advance()
    return json_response(
        {
            "clock_s": engine.clock.now(),
            "busy_s": engine.busy_s,
            "generated_tokens": engine.generated_tokens,
            "input_tokens": engine.input_tokens,
            "cached_tokens": engine.cached_tokens,
            "samples": list(engine.samples) if "samples" in request.query else [],
            "answers_begun": len(state.model.begun),
            "answers": list(state.model.begun) if "answers" in request.query else [],
        }
    )


async def _becomes_idle(state: State, deadline: float) -> bool:
    state.engine.advance()
    while state.engine.busy:
        if time.monotonic() >= deadline:
            return False
        await asyncio.sleep(_IDLE_CHECK_S)
    return True


def _holds_weights(path: str) -> bool:
    return any(Path(path).glob("*.safetensors")) or any(Path(path).glob("*.bin"))


def _written_at(path: str) -> float:
    stats = (file.stat() for file in Path(path).glob("*.safetensors"))
    return max((stat.st_mtime for stat in stats if stat.st_size), default=0)


def outcome(failure: str | None) -> web.Response:
    body = {"success": not failure, "message": failure or "Succeeded.", "num_paused_requests": 0}
    return json_response(body, 400 if failure else 200)
