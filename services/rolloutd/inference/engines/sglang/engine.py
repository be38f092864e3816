"""A running SGLang server, over HTTP."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Collection, Sequence

from rolloutd.config import Config
from rolloutd.inference.engines import labels, replies
from rolloutd.inference.engines.base import (
    MIXED,
    RELEASED,
    UNLABELLED,
    ContextFull,
    EngineError,
    Refused,
    Request,
    ServerInfo,
    Stuck,
    Take,
)
from rolloutd.inference.engines.remote import SCORE_S, Remote
from rolloutd.inference.engines.sglang import lora, wire
from rolloutd.v1.buffer_pb2 import Broadcast

log = logging.getLogger(__name__)

# After any other failure to load, part of the new weights may be in place.
_NOTHING_LOADED = ("Failed to get weights iterator", "Failed to get model loader", "api_key")
_NO_DRAFT = {"selector": "target"}  # By default a call applies to a draft model too.


class SGLang(Remote):
    """The calls that launched and attached servers share."""

    kind = "SGLang"

    def __init__(self, name: str, url: str, config: Config) -> None:
        super().__init__(name, url, config)
        if admin_key := replies.key_in(config.inference.admin_api_key):
            self._admin = replies.headers_for(admin_key)
        self._settings: wire.ServerSettings | None = None
        self._incremental = False
        self._lora_targets = [lora.ALL]
        self._gives_checksums = True
        self._group_name = ""

    async def probe(self) -> ServerInfo:
        # /health would generate a token, and hangs while the server is paused. This always answers.
        known, self._settings = self._settings, None
        label = (await self._get("/model_info", wire.ModelInfo)).weight_version
        self._note_label(label)
        if known is None or label == UNLABELLED:  # It may have restarted with other flags.
            known = await self._get("/server_info", wire.ServerSettings)
        self._settings, self._incremental = known, known.incremental_streaming_output
        self._lora_targets = known.lora_target_modules or [lora.ALL]
        if known.folder_obstacle:  # It can serve the model only as it has loaded it itself.
            self.initial_weights = self.initial_weights or known.model_path
        return known.info(labels.version_of(label))

    async def generate(self, request: Request, take: Take) -> None:
        body = wire.encode_request(request, incremental=self._incremental, adapter=self._adapter)
        columns = request.sampling.top_logprobs, request.sampling.keep_mask
        async with self._open(self._requests, "/generate", self._user, body, None) as response:
            if not replies.streams(request):
                return take(
                    await self._decode(wire.decode_reply, await response.read(), 0, *columns)
                )
            taken, finished, unread = 0, False, bytearray()
            async for data in response.content.iter_any():
                for event in replies.complete_events(unread, data):
                    chunk = await self._decode(wire.decode_reply, event, taken, *columns)
                    taken, finished = taken + len(chunk.ids), bool(chunk.finish)
                    take(chunk)
        if not finished:
            raise EngineError("SGLang's stream ended before its request did")
        return None

    def chunk_tokens(self, request: Request) -> int:
        return wire.chunk_tokens(request, incremental=self._incremental)

    async def score(self, ids: Sequence[int]) -> list[float]:
        body = wire.encode_scoring(ids, self._adapter)
        try:
            reply = await self._send("/generate", self._user, body, SCORE_S)
        except ContextFull:
            return []
        return wire.decode_scores(reply, ids)[0]

    async def checksum(self) -> str:
        # Each GPU hashes its own shards. Experts are most of a large model, and are left out.
        body = {"action": "checksum", "skip_tensor_list": ["experts"], **_NO_DRAFT}
        try:
            reply = await self._post("/weights_checker", body, None)
        except Refused as refusal:  # It cannot hash some quantized formats.
            if self._gives_checksums:
                log.warning("worker %s is checked by its logprobs alone: %s", self.name, refusal)
            self._gives_checksums = False
            return ""
        return replies.read(reply, wire.Checksum).per_engine_checksum

    async def abort(self, request_ids: Collection[str] | None) -> None:
        if request_ids is None:
            await self._post("/abort_request", {"abort_all": True})
        for request_id in request_ids or ():
            await self._post("/abort_request", {"rid": request_id})

    async def clear(self) -> None:
        deadline = time.monotonic() + self._config.inference.abort_timeout_s
        while True:
            try:
                await self._post("/flush_cache", {})
                return
            except Refused as refusal:  # It is busy, or else the abort will be refused too.
                await self.abort(None)
                if time.monotonic() > deadline:
                    raise Stuck(f"a request goes on after being aborted ({refusal})") from None
            await asyncio.sleep(0.05)

    async def load(self, path: str, version: str, *, keep_cache: bool = False) -> None:
        if obstacle := (await self._known_settings()).folder_obstacle:
            raise Refused(
                f"the server {obstacle}. Broadcast the weights, with no path, or restart the "
                "server with them."
            )
        body = {"model_path": path, "weight_version": version, "flush_cache": not keep_cache}
        try:
            await self._post("/update_weights_from_disk", body, None)
        except Refused as refusal:
            if any(sign in str(refusal) for sign in _NOTHING_LOADED):
                raise
            raise EngineError(str(refusal)) from None
        self._note_label(version)
        await self._post("/continue_generation", {})  # Requests to a paused server would hang.

    async def load_adapter(self, path: str, version: str) -> None:
        settings = await self._known_settings()
        if settings.adapter_obstacle:
            raise Refused(f"inference.lora is set, but SGLang {settings.adapter_obstacle}")
        label = labels.new_adapter_name(version) if path else version
        if path:
            # With data-parallel attention, SGLang takes only pinned adapters.
            body = {"lora_name": label, "lora_path": path, "pinned": settings.attn_dp_size > 1}
            await self._post("/load_lora_adapter", body, None)
        await self._serve_only(label, "/unload_lora_adapter")

    def adapter_fault(self, adapted: Collection[str], others: Collection[str]) -> str:
        return lora.adapter_fault(adapted, others, self._lora_targets)

    async def relabel(self, version: str) -> None:
        await self._post("/update_weight_version", {"new_version": version})
        self._note_label(version)
        await self._post("/continue_generation", {})

    async def receive(
        self, broadcast: Broadcast, first_rank: int, version: str, on_bucket: Callable[[], None]
    ) -> None:
        group = {"group_name": broadcast.group_name}
        if broadcast.group_name != self._group_name:
            await self._leave_group()
            place = {"master_address": broadcast.host, "master_port": broadcast.port}
            place |= {"rank_offset": first_rank, "world_size": broadcast.world_size}
            body = group | place | {"backend": broadcast.backend}
            await self._post("/init_weights_update_group", body, None)
            self._group_name = broadcast.group_name
        await self.relabel(MIXED)  # If this service dies half-way, the label must not lie.
        await self._begin_update()
        try:
            for bucket in broadcast.buckets:
                described = {
                    "names": [tensor.name for tensor in bucket.tensors],
                    "dtypes": [tensor.dtype for tensor in bucket.tensors],
                    "shapes": [list(tensor.shape) for tensor in bucket.tensors],
                    "flush_cache": False,  # It is empty, or is meant to be kept.
                    **_NO_DRAFT,
                }
                await self._post("/update_weights_from_distributed", group | described, None)
                on_bucket()
        except EngineError:
            with contextlib.suppress(EngineError):  # The first error is the cause.
                await self._post("/end_weight_update", {})
            raise
        await self._post("/end_weight_update", {}, None)
        await self.relabel(version)

    async def release(self, parts: Collection[str]) -> None:
        if "weights" in parts:
            await self.relabel(RELEASED)
        await self._post("/release_memory_occupation", _tags(parts), None)

    async def restore(self, parts: Collection[str]) -> None:
        await self._post("/resume_memory_occupation", _tags(parts), None)

    async def _known_settings(self) -> wire.ServerSettings:
        return self._settings or await self._get("/server_info", wire.ServerSettings)

    async def _begin_update(self) -> None:
        try:
            await self._post("/begin_weight_update", _NO_DRAFT, None)
        except Refused as refusal:
            if "already open" not in str(refusal):  # An earlier service died inside it.
                raise

    async def _leave_group(self) -> None:
        name, self._group_name = self._group_name, ""
        if name:
            try:
                await self._post("/destroy_weights_update_group", {"group_name": name}, None)
            except Refused as refusal:  # It has restarted since.
                log.info("worker %s was no longer in its process group: %s", self.name, refusal)


def _tags(parts: Collection[str]) -> dict[str, list[str]]:
    graphs = ["cuda_graph"] if "kv_cache" in parts else []
    return {"tags": [*sorted(parts), *graphs]}
