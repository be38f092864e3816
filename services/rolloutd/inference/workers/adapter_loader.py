"""The loader under `inference.lora`: a version is an adapter over the config's model, or none."""

import asyncio
from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec

from rolloutd.inference.engines.base import (
    BASE,
    MIXED,
    RELEASED,
    UNLABELLED,
    Refused,
    ServerInfo,
)
from rolloutd.inference.workers import adapter_inbox
from rolloutd.inference.workers.adapter_names import check_adapter
from rolloutd.inference.workers.contents import Contents, hinting_at_sharing
from rolloutd.inference.workers.loader import Loader, folder_fault, missed
from rolloutd.v1.buffer_pb2 import Bucket
from rolloutd.v1.worker_pb2 import Base, WeightsOrder


class AdapterLoader(Loader):
    """Loads the base model too, but only where it may be missing or spoiled."""

    _has_base = False
    _is_as_launched = False  # Nothing has touched the base since the server started.

    @cached_property
    def _inbox(self) -> adapter_inbox.AdapterInbox:
        return adapter_inbox.AdapterInbox(self._config.state_dir / "adapters")

    def ranks(self, info: ServerInfo) -> int:
        return 1

    def broadcast_obstacle(self, info: ServerInfo) -> str:
        if self._engine.host:
            return "is on another machine than its service, which would receive the adapter"
        return "" if find_spec("torch") else "has a service without torch, which a broadcast needs"

    def delta_obstacle(self, info: ServerInfo | None) -> str:
        return "takes only adapters under inference.lora, and a delta update is a whole model"

    def check_buckets(self, buckets: Sequence[Bucket]) -> None:
        adapter_inbox.check_buckets(buckets)

    def base_fault(self, contents: Contents, base: Base, held: str) -> str:
        return ""

    async def checksum(self) -> str:
        return ""  # An engine's covers only the base.

    def close(self) -> None:
        self._inbox.keep_only()

    async def move_memory(self, released: set[str]) -> None:
        if "weights" in released:
            self._has_base = self._is_as_launched = False
        await super().move_memory(released)

    async def _take(
        self, order: WeightsOrder, instance: str, info: ServerInfo, held: str
    ) -> Contents:
        if held == UNLABELLED:
            self._has_base = self._is_as_launched = self._engine.initial_weights == self._model
        elif held in ("", RELEASED, MIXED) and not self._is_as_launched:
            # One as launched is spared, since a quantized model cannot load twice.
            self._has_base = False
        if self._is_sent_to(order, instance):
            self._inbox.keep_only(order.base.version)  # It returns if this update is rejected.
            with self._receiving(order):
                rank = order.broadcast.first_ranks[instance]
                await self._inbox.receive(order.broadcast, rank, order.version)
        if not (path := order.path or self._inbox.folder_of(order.version)):
            raise missed(order)
        return await self._load_adapter("" if path == self._model else path, order)

    async def _load_adapter(self, path: str, order: WeightsOrder) -> Contents:
        self._show_path(path)
        contents = Contents()
        if path:
            contents = await asyncio.to_thread(check_adapter, path, self._names, self._engine)
        if fault := folder_fault(order, contents.digest):
            raise Refused(fault)
        if not self._has_base:
            await self._load(self._model, BASE)
            self._has_base = True
        with hinting_at_sharing(bool(path and not contents.digest)):
            await self._engine.load_adapter(path, order.version)
        return contents
