"""A running vLLM server, over HTTP. All but generation goes through the routes of its dev mode."""

import asyncio
import contextlib
import hashlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import msgspec

from rolloutd.config import Config
from rolloutd.errors import SetupError
from rolloutd.inference.engines import labels, replies
from rolloutd.inference.engines.base import (
    CHUNK_TOKENS,
    MIXED,
    RELEASED,
    UNLABELLED,
    Chunk,
    ContextFull,
    EngineError,
    Refused,
    Request,
    ServerInfo,
    Stuck,
    Take,
    Unreachable,
)
from rolloutd.inference.engines.remote import SCORE_S, Remote
from rolloutd.inference.engines.vllm import wire
from rolloutd.inference.engines.vllm.settings import Needs, ServerSettings
from rolloutd.model.adapters import JOINED
from rolloutd.v1.buffer_pb2 import Broadcast

_BUSY_S = 45  # vLLM answers between two steps, and a step may compile a kernel.
_WEIGHT_FILES = (".safetensors", ".bin", ".pt")


class VLLM(Remote):
    """The calls that launched and attached servers share."""

    kind = "vLLM"
    takes_some_tensors = False
    _needs: Needs

    def __init__(self, name: str, url: str, config: Config) -> None:
        super().__init__(name, url, config)
        self._settings: ServerSettings | None = None
        self._is_in_doubt = True  # It may have restarted with other flags.

    async def probe(self) -> ServerInfo:
        if fault := self._needs.fault:
            raise SetupError(fault)
        is_in_doubt, self._is_in_doubt = self._is_in_doubt, True
        self._note_label(label := await self._read_label())
        if is_in_doubt or label == UNLABELLED:
            self._settings = await self._checked_settings()
        self._is_in_doubt = False
        return self._known.info(labels.version_of(label))

    async def generate(self, request: Request, take: Take) -> None:
        body, headers = wire.encode_request(request, self._known, self._adapter), self._user
        if request.dp_rank is not None:
            headers = headers | {"X-data-parallel-rank": str(request.dp_rank)}
        async with self._open(self._requests, wire.GENERATE, headers, body, None) as response:
            if not replies.streams(request):
                return take(await self._decode(wire.decode_reply, await response.read(), request))
            last: Chunk | None = None  # It waits for the count of cached tokens, which follows.
            unread = bytearray()
            async for data in response.content.iter_any():
                for event in replies.complete_events(unread, data):
                    chunk = await self._decode(wire.decode_reply, event, request)
                    if last:
                        last.cached_tokens = chunk.cached_tokens
                    elif chunk.finish:
                        last = chunk
                    else:
                        take(chunk)
        if not last:
            raise EngineError("vLLM's stream ended before its request did")
        return take(last)

    def chunk_tokens(self, request: Request) -> int:
        return CHUNK_TOKENS if replies.streams(request) else request.max_new_tokens

    async def score(self, ids: Sequence[int]) -> list[float]:
        body = {"token_ids": list(ids), "sampling_params": wire.scoring(), "model": self._adapter}
        try:
            reply = await self._post(wire.GENERATE, body, SCORE_S)
        except ContextFull:
            return []
        return wire.decode_scores(replies.read(reply, wire.Scored), ids)[0]

    async def checksum(self) -> str:
        reply = await self._post("/weight_checker", {"action": "checksum"}, None)
        each = replies.read(reply, wire.Checksums).checksums
        return hashlib.sha256(msgspec.json.encode(each, order="sorted")).hexdigest()

    async def abort(self, request_ids: Collection[str] | None) -> None:
        if request_ids is None or request_ids:  # To vLLM, an empty list means all.
            named = [wire.REQUEST_PREFIX + request_id for request_id in request_ids or ()]
            await self._post("/abort_requests", {"request_ids": named})

    async def clear(self) -> None:
        # A pause returns once every rank is idle. A mere reset of the cache may fail with a 200.
        limit_s = self._config.inference.abort_timeout_s
        try:
            async with asyncio.timeout(limit_s):
                await self._post("/pause?mode=abort&clear_cache=true", {}, None)
        except TimeoutError:
            raise Stuck(f"it was not idle {limit_s:g} s after an abort") from None
        await self._resume()

    async def load(self, path: str, version: str, *, keep_cache: bool = False) -> None:
        """The prefix cache is as `clear` has left it. Any failure may leave the weights mixed."""
        if not self.host and await asyncio.to_thread(_lacks_weights, Path(path)):
            raise Refused(f"{path} holds no weights")
        await self.relabel(MIXED)
        call = {"method": "reload_weights", "kwargs": {"weights_path": path}}
        try:
            await self._post("/collective_rpc", call, None)
        except Unreachable:
            raise
        except EngineError as error:  # vLLM hides the paths in its messages.
            raise EngineError(f"cannot load {path}, which the server must see: {error}") from None
        await self.relabel(version)

    async def load_adapter(self, path: str, version: str) -> None:
        label = labels.new_adapter_name(version) if path else version
        try:
            if path:
                body = {"lora_name": label, "lora_path": path}
                await self._post("/v1/load_lora_adapter", body, None)
        except Unreachable:
            raise
        except EngineError as error:  # An adapter that does not fit gets a 500.
            raise Refused(str(error)) from None
        await self._serve_only(label, "/v1/unload_lora_adapter")

    def adapter_fault(self, adapted: Collection[str], others: Collection[str]) -> str:
        """vLLM refuses a module that it cannot adapt, but skips one that its flags leave out."""
        lora = self._known.config.lora_config
        if not (lora and (targets := lora.target_modules)):
            return ""
        names = {module.rpartition(".")[2] for module in adapted}
        if left_out := sorted(n for n in names if {n, JOINED.get(n)}.isdisjoint(targets)):
            return f"add {', '.join(left_out)} to the server's --lora-target-modules"
        return ""

    async def relabel(self, version: str) -> None:
        await self._write_label(version)
        self._note_label(version)
        await self._resume()

    async def receive(
        self, broadcast: Broadcast, first_rank: int, version: str, on_bucket: Callable[[], None]
    ) -> None:
        place = {"host": broadcast.host, "port": broadcast.port, "name": broadcast.group_name}
        place |= {"backend": broadcast.backend, "world_size": broadcast.world_size}
        await self.relabel(MIXED)  # If this service dies half-way, the label must not lie.
        body = {"init_info": place | {"first_rank": first_rank}}
        await self._post("/init_weight_transfer_engine", body, None)
        await self._begin_update()
        for bucket in broadcast.buckets:
            tensors = [(one.name, one.dtype, list(one.shape)) for one in bucket.tensors]
            await self._post("/update_weights", {"update_info": {"tensors": tensors}}, None)
            on_bucket()
        await self._post("/finish_weight_update", {}, None)
        await self._post("/reset_encoder_cache", {})  # It has the old weights' image embeddings.
        await self.relabel(version)

    async def release(self, parts: Collection[str]) -> None:
        """vLLM frees both parts or none, and none while its weights are asleep."""
        await self.relabel(RELEASED)
        if "weights" not in parts:
            await self.restore(["weights"])
        await self._post("/sleep?level=2", {}, None)

    async def restore(self, parts: Collection[str]) -> None:
        for part in sorted(parts, reverse=True):  # One that is awake would void the whole call.
            await self._post(f"/wake_up?tags={part}", {}, None)

    @property
    def _known(self) -> ServerSettings:
        assert self._settings, "the server has been probed"
        return self._settings

    async def _checked_settings(self) -> ServerSettings:
        settings = await self._get("/server_info?config_format=json", ServerSettings, _BUSY_S)
        if remedy := self._needs.remedy(settings):
            raise SetupError(f"cannot use the vLLM at {self._url}. Start it {remedy}.")
        self.max_stop_strings = settings.variables.vllm_max_stop_strings
        return settings

    async def _read_label(self) -> str:
        try:
            return (await self._get("/weight_info", wire.WeightInfo, _BUSY_S)).weight_version
        except Refused as refusal:
            if "answered 404" not in str(refusal):
                raise
        flags = " ".join(self._needs.sampling_flags)
        raise SetupError(
            f"cannot use the vLLM at {self._url}. Start 0.36 with VLLM_SERVER_DEV_MODE=1 and "
            f"{flags}, on a private network: whoever reaches it can then replace its weights."
        )

    async def _write_label(self, label: str) -> None:
        await self._post("/update_weight_version", {"new_version": label}, _BUSY_S)

    async def _resume(self) -> None:
        """Unlike /resume, this leaves a server paused while some of its memory is released."""
        await self._post("/wake_up?tags=scheduling", {}, _BUSY_S)

    async def _begin_update(self) -> None:
        try:
            await self._post("/start_weight_update", {}, None)
        except EngineError:  # An earlier service may have died inside one.
            with contextlib.suppress(EngineError):  # That one is incomplete, but this ends it.
                await self._post("/finish_weight_update", {}, None)
            await self._post("/start_weight_update", {}, None)


def _lacks_weights(folder: Path) -> bool:
    try:
        return not any(file.suffix in _WEIGHT_FILES for file in folder.iterdir())
    except OSError:  # The server may see what this service cannot, or the name is the hub's.
        return False
