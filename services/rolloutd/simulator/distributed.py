"""The routes that take weights from a real torch process group. Only these need torch."""

import asyncio
import zlib
from collections.abc import Mapping
from typing import Any

from aiohttp import web

from rolloutd.simulator.admin import outcome
from rolloutd.simulator.state import State


def checksum_of(tensors: Mapping[str, Any], checksum: int = 0) -> int:
    """Folds tensors into the number that stands for them as simulated weights."""
    for name, tensor in tensors.items():
        checksum = zlib.crc32(name.encode() + tensor.float().numpy().tobytes(), checksum)
    return checksum


async def init_group(state: State, request: web.Request) -> web.Response:
    body = await request.json()
    keys = ("master_address", "master_port", "group_name", "backend", "rank_offset", "world_size")

    def join(*place: Any) -> Any:
        from rolloutd.system.process_group import ProcessGroup

        return ProcessGroup.join(*place)

    try:
        state.process_groups[body["group_name"]] = await asyncio.to_thread(
            join, *(body[key] for key in keys)
        )
    except (ImportError, RuntimeError, ValueError) as error:
        return outcome(f"Failed to initialize custom process group: {error}.")
    return outcome(None)


async def destroy_group(state: State, request: web.Request) -> web.Response:
    if group := state.process_groups.pop((await request.json())["group_name"], None):
        group.close()
    return outcome(None if group else "The group to be destroyed does not exist.")


async def begin_update(state: State, _: web.Request) -> web.Response:
    if state.update_checksum is not None:
        return outcome("a weight-update session is already open; call end_weight_update() first")
    state.update_checksum = 0
    return outcome(None)


async def end_update(state: State, _: web.Request) -> web.Response:
    was_open, state.update_checksum = state.update_checksum is not None, None
    return outcome(None if was_open else "no weight-update session is open")


async def receive(state: State, request: web.Request) -> web.Response:
    body = await request.json()
    if state.update_checksum is None:
        return outcome("update_weights_from_distributed must run between begin and end")
    specs = zip(body["names"], body["dtypes"], body["shapes"], strict=True)
    try:
        tensors = await asyncio.to_thread(
            state.process_groups[body["group_name"]].receive, specs, "cpu"
        )
    except (KeyError, RuntimeError) as error:
        return outcome(f"Failed to receive weights: {error}")
    await state.may_update.wait()
    state.update_checksum = checksum_of(tensors, state.update_checksum)
    if not state.faults.skip_tensors:
        state.engine.weights = f"tensors {state.update_checksum}"
    return outcome("simulated failure" if state.faults.fires("fail_updates") else None)
