"""The routes that load, unload and list LoRA adapters."""

import json
from pathlib import Path

from aiohttp import web

from rolloutd.model.adapters import CONFIG_FILE
from rolloutd.simulator.state import State, json_response


async def load_adapter(state: State, request: web.Request) -> web.Response:
    """As SGLang does, it leaves the weight version alone."""
    body, adapters = await request.json(), state.engine.adapters
    name, path = body["lora_name"], body["lora_path"]
    if not state.settings.enable_lora:
        return _outcome("LoRA is not enabled. Please set `--enable-lora` to enable LoRA.")
    if name in adapters:
        return _outcome(f"Failed to load LoRA adapter {name} because it is already loaded")
    try:
        rank = _rank_of(path)
    except (OSError, ValueError) as error:
        return _outcome(str(error))
    if rank > state.settings.max_lora_rank:
        return _outcome(f"LoRA adapter {name} with rank {rank} exceeds `--max-lora-rank`")
    await state.may_update.wait()
    adapters[name] = "" if state.faults.skip_tensors else path
    return _outcome(None)


async def unload_adapter(state: State, request: web.Request) -> web.Response:
    name = (await request.json())["lora_name"]
    was_loaded = state.engine.adapters.pop(name, None) is not None
    return _outcome(None if was_loaded else f"LoRA with name {name} does not exist.")


async def models(state: State, _: web.Request) -> web.Response:
    names = [state.settings.model_path, *state.engine.adapters]
    return json_response({"object": "list", "data": [{"id": name} for name in names]})


def _rank_of(path: str) -> int:
    return int(json.loads(Path(path, CONFIG_FILE).read_bytes())["r"])


def _outcome(failure: str | None) -> web.Response:
    return json_response(
        {"success": not failure, "error_message": failure}, 400 if failure else 200
    )
