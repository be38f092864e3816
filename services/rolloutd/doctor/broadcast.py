"""Sends the engines zeros, sees that they take effect, and loads the model back."""

import asyncio
from collections.abc import Sequence

import torch

from rolloutd.client.weights.broadcast import group_of, open_store
from rolloutd.config import Config
from rolloutd.core.weights_check import gap
from rolloutd.doctor.examination import LABEL, NO_CHANGE, Examination
from rolloutd.doctor.findings import Failed, Skipped
from rolloutd.inference.workers.tensor_names import TensorNames
from rolloutd.system.addresses import own_address
from rolloutd.system.process_group import ProcessGroup
from rolloutd.v1.buffer_pb2 import Broadcast

_TIMEOUT_S = 60  # For each bucket.
_BUCKET_TENSORS = 4


async def check_broadcast(examinations: Sequence[Examination], config: Config) -> str:
    for examination in examinations:
        examination.require_loads()
    if obstacle := examinations[0].info.broadcast_obstacle:
        raise Skipped(f"the server {obstacle}, so update it from a folder")
    is_whole = not all(one.engine.takes_some_tensors for one in examinations)
    shapes = await asyncio.to_thread(_shapes_to_send, config.model, is_whole=is_whole)
    receivers, device = _choose_ends(examinations)
    host = await asyncio.to_thread(own_address, receivers[0].engine.host or "127.0.0.1")
    members = [(receiver.engine.name, receiver.info.ranks) for receiver in receivers]
    broadcast = group_of(members, torch.device(device).type)
    broadcast.host = host
    for index, (name, shape) in enumerate(shapes.items()):
        if index % _BUCKET_TENSORS == 0:
            broadcast.buckets.add()
        broadcast.buckets[-1].tensors.add(name=name, dtype="bfloat16", shape=shape)
    try:
        await _send(broadcast, receivers, device)
        changed = [await receiver.score() for receiver in receivers]
    finally:
        await asyncio.gather(*(receiver.load() for receiver in receivers))
    for receiver, scores in zip(receivers, changed, strict=True):
        await _check_effects(receiver, scores)
    way = "NCCL" if device != "cpu" else "gloo (NCCL was not tried, as it needs a GPU to spare)"
    effect = "took effect" if changed[0] else "arrived"
    return f"zeros from {host} {effect} on {len(receivers)} of {len(examinations)}, over {way}"


def _shapes_to_send(model: str, *, is_whole: bool) -> dict[str, tuple[int, ...]]:
    names = TensorNames(model, enabled=True)
    if not (norm := names.final_norm()):
        raise Skipped(f"{model} has no safetensors with a final norm to send")
    return {name: one.shape for name, one in names.reference.items()} if is_whole else dict([norm])


def _choose_ends(examinations: Sequence[Examination]) -> tuple[Sequence[Examination], str]:
    """NCCL allows one member on each GPU. The last launched server can lend its last one."""
    engines = [examination.engine for examination in examinations]
    if torch.cuda.is_available() and all(engine.host for engine in engines):
        return examinations, "cuda:0"
    if torch.cuda.is_available() and len(engines) > 1 and engines[0].sees_our_files:
        return examinations[:-1], f"cuda:{torch.cuda.device_count() - 1}"
    return examinations, "cpu"


async def _send(broadcast: Broadcast, receivers: Sequence[Examination], device: str) -> None:
    store = open_store(broadcast.host, broadcast.world_size)
    broadcast.port = store.port
    groups: list[ProcessGroup] = []

    def send() -> None:
        place = (broadcast.group_name, broadcast.backend, 0, broadcast.world_size)
        groups.append(ProcessGroup(store, *place, _TIMEOUT_S))
        for bucket in broadcast.buckets:
            shapes = [list(spec.shape) for spec in bucket.tensors]
            groups[0].broadcast(torch.zeros(s, dtype=torch.bfloat16, device=device) for s in shapes)

    async def receive(receiver: Examination) -> None:
        engine = receiver.engine
        await engine.clear()
        await engine.receive(broadcast, broadcast.first_ranks[engine.name], LABEL, allow_more_time)

    def allow_more_time() -> None:
        if not deadline.expired():
            deadline.reschedule(asyncio.get_running_loop().time() + 2 * _TIMEOUT_S)

    try:
        async with asyncio.timeout(2 * _TIMEOUT_S) as deadline:
            await asyncio.gather(asyncio.to_thread(send), *map(receive, receivers))
    except (RuntimeError, TimeoutError) as error:
        raise Failed(f"it broke off: {str(error) or 'a server did not answer'}") from None
    finally:
        for group in groups:
            group.close()


async def _check_effects(receiver: Examination, changed: Sequence[float]) -> None:
    name, sound = receiver.engine.name, receiver.scores
    if not sound:
        return
    if (change := gap(changed, sound)) < NO_CHANGE:
        raise Failed(f"{name} reported success, and its logprobs did not change")
    if gap(await receiver.score(), sound) > change / 2:
        raise Failed(
            f"{name} reported a reload after it, and kept the broadcast's weights",
            "Restart the server. Its updates from a folder have no effect.",
        )
