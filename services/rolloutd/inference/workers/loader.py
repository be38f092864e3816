"""Brings one server's memory and weights to what an order asks, and gives up on one that hangs."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress

from rolloutd.config import Config
from rolloutd.core.delta_paths import is_delta
from rolloutd.core.samples import ANY_NAMES, Sample, names_of
from rolloutd.core.weights_check import some
from rolloutd.inference import metrics
from rolloutd.inference.engines.base import (
    MIXED,
    UNLABELLED,
    Engine,
    EngineError,
    Refused,
    ServerInfo,
    Stuck,
)
from rolloutd.inference.workers.contents import Contents, hinting_at_sharing
from rolloutd.inference.workers.copies import Copies
from rolloutd.inference.workers.tensor_names import TensorNames
from rolloutd.v1.buffer_pb2 import Bucket
from rolloutd.v1.worker_pb2 import Base, WeightsOrder


def missed(order: WeightsOrder) -> Refused:
    return Refused(
        f"it missed weights {order.version}, which have no path, so it waits for the next update"
    )


def folder_fault(order: WeightsOrder, digest: str) -> str:
    """Why tensors with this digest are not the order's weights, or nothing."""
    if not (order.path and order.digest and digest) or digest == order.digest:
        return ""
    return (
        f"{order.path} has changed since weights {order.version} were loaded from it, so it waits "
        "for the next update"
    )


class Loader:
    """Knows what the server cannot say: which memory it has released, and if a load broke off."""

    def __init__(
        self,
        engine: Engine,
        config: Config,
        names: TensorNames,
        copies: Copies,
        on_change: Callable[[], None],
    ) -> None:
        self.path = ""  # The checkpoint that the server is reading now.
        self.released: set[str] = set()
        self.tainted = False  # A load failed half-way, so the server's label means nothing.
        self.keeps_cache = config.production.keep_cache
        self.cache_salt = self._new_salt()  # All that is cached under it is of the weights held.
        self._engine = engine
        self._config, self._settings = config, config.inference
        self._names, self._copies = names, copies
        self._model = config.model
        self._as_started: str | None = None  # A version that is only a label on its first weights.
        self._on_change = on_change
        self._broadcast_tried = ""  # The id of its order.
        self._deadline: asyncio.Timeout | None = None
        self._is_receiving = self._is_withdrawn = False

    def ranks(self, info: ServerInfo) -> int:
        """The worker's size in a broadcast."""
        return info.ranks

    def broadcast_obstacle(self, info: ServerInfo) -> str:
        return info.broadcast_obstacle

    def delta_obstacle(self, info: ServerInfo | None) -> str:
        if self._engine.host:
            return (
                "is on another machine than its service, and cannot see the service's copy of a "
                "delta update. Run a service on each server's machine, or leave out delta=True"
            )
        return info.folder_obstacle if info else ""

    async def prepare(self, path: str, info: ServerInfo | None) -> str:
        """Fetches and checks a delta update. Gives why the server could not take it, or nothing."""
        try:
            folder = await self._fetch(path, info)
            await asyncio.to_thread(self._names.check_folder, folder, must_see=True)
        except Refused as refusal:
            return str(refusal)
        return ""

    def check_buckets(self, buckets: Sequence[Bucket]) -> None:
        """Raises `Refused` if a broadcast of these would not fit. This may block."""
        self._names.check(Contents.of_broadcast(buckets).tensors)

    def base_fault(self, contents: Contents, base: Base, held: str) -> str:
        """Why the update would not make its version of a server that holds `held`, or nothing."""
        lacking = self._names.lacking(contents.tensors)
        if lacking and not self._engine.takes_some_tensors:
            return f"{self._engine.kind} takes only whole updates, and this lacks {some(lacking)}"
        if self._is_base(held, base) or base.names in (ANY_NAMES, names_of(contents.digest)):
            return ""
        if lacking:
            return (
                "a worker has restarted, released its weights or missed an update, so it needs "
                f"them all, and these lack {some(lacking)}"
            )
        return ""

    async def checksum(self) -> str:
        """Of what the server computes with. Empty if it cannot tell."""
        return await self._engine.checksum()

    async def initial_sample(self) -> Sample:
        """Of the weights that the server has started with, if those are known."""
        is_known = self._engine.initial_weights == self._model
        return (await asyncio.to_thread(self._names.model_contents)).sample if is_known else {}

    async def disown(self) -> None:
        """The server's label is not true. A later service must not believe it either."""
        self.tainted = True
        with suppress(Refused):  # An engine inside this service ends with it.
            await self._engine.relabel(MIXED)

    def close(self) -> None:
        """Deletes any files of its own."""

    @asynccontextmanager
    async def time_limit(self) -> AsyncIterator[None]:
        """Ends the block with `Stuck` after `load_timeout_s`, or sooner by `withdraw`."""
        self._is_withdrawn = False
        try:
            async with asyncio.timeout(self._settings.load_timeout_s) as self._deadline:
                yield
        except TimeoutError:
            if self._is_withdrawn:
                raise Stuck("it went on waiting in a broadcast that had been given up") from None
            raise Stuck(
                f"it did not finish loading in {self._settings.load_timeout_s:g} s "
                "(inference.load_timeout_s)"
            ) from None
        finally:
            self._deadline = None

    def withdraw(self) -> None:
        """The order has ended. Its broadcast may go on only for as long as tensors arrive.

        Over NCCL, a server does not notice that the trainer has gone, and waits for half an hour.
        """
        if self._is_receiving and not self._is_withdrawn:
            self._is_withdrawn = True
            self._note_progress()

    async def move_memory(self, released: set[str]) -> None:
        if more := released - self.released:
            await self._engine.release(more)
            self.released |= more
        if back := self.released - released:
            await self._engine.restore(back)
            self.released -= back

    async def take_weights(
        self, order: WeightsOrder, instance: str, info: ServerInfo, held: str
    ) -> Contents:
        """Gives the server the order's weights, from a folder, a broadcast or a new label.

        `held` is the server's version, and empty if that cannot be trusted.
        """
        self.cache_salt = self._new_salt()
        with metrics.LOAD_SECONDS.labels(self._engine.name).time():
            contents = await self._take(order, instance, info, held)
        if await asyncio.to_thread(contents.is_rewritten):
            await self.disown()
            raise EngineError(f"{order.path} was written to while it was being loaded")
        return contents

    async def _take(
        self, order: WeightsOrder, instance: str, info: ServerInfo, held: str
    ) -> Contents:
        # Loading again would double the start-up, and quantized models cannot load twice.
        is_as_started = held == UNLABELLED or (info.folder_obstacle and held == self._as_started)
        if is_as_started and order.path == self._engine.initial_weights != "":
            await self._engine.relabel(order.version)
            self._as_started = order.version
            return Contents(sample=await self.initial_sample())
        if order.path:
            return await self._take_folder(order, info, held)
        if self._is_sent_to(order, instance):
            return await self._take_broadcast(order, instance, held)
        if instance not in order.relabel_instances:
            raise missed(order)
        await self._engine.relabel(order.version)
        return Contents()

    async def _take_folder(self, order: WeightsOrder, info: ServerInfo, held: str) -> Contents:
        self._show_path(order.path)
        folder = await self._folder_of(order.path, info)
        # The folder that a server started with has names that the server knows.
        needs_check = self._names.enabled and order.path != info.started_with
        contents = await asyncio.to_thread(
            self._names.check_folder,
            folder,
            must_see=needs_check or self._engine.sees_our_files,
        )
        if fault := folder_fault(order, contents.digest) or self.base_fault(
            contents, order.base, held
        ):
            raise Refused(fault)
        await self._lay_base(contents, order.base, held)
        is_copy_unseen = folder != order.path and not self._engine.sees_our_files
        with hinting_at_sharing(is_copy_unseen or not (contents.digest or folder == self._model)):
            await self._load(folder, order.version)
        return contents

    async def _folder_of(self, path: str, info: ServerInfo) -> str:
        """A slow fetch is no sign that the server hangs, so the time limit begins anew after it."""
        if not is_delta(path):
            return path
        assert self._deadline
        self._deadline.reschedule(None)
        folder = await self._fetch(path, info)
        self._deadline.reschedule(asyncio.get_running_loop().time() + self._settings.load_timeout_s)
        return folder

    async def _fetch(self, path: str, info: ServerInfo | None) -> str:
        if obstacle := self.delta_obstacle(info):
            raise Refused(f"worker {self._engine.name} {obstacle}.")
        return await self._copies.fetch(path)

    async def _take_broadcast(self, order: WeightsOrder, instance: str, held: str) -> Contents:
        """A worker that the tensors are of no use to still takes them, or the others would hang."""
        contents = Contents.of_broadcast(order.broadcast.buckets)
        try:
            if not (fault := self.base_fault(contents, order.base, held)):
                await self._lay_base(contents, order.base, held)
        except Refused as refusal:
            fault = str(refusal)
        self.tainted, rank = True, order.broadcast.first_ranks[instance]
        with self._receiving(order):
            label = MIXED if fault else order.version
            await self._engine.receive(order.broadcast, rank, label, self._note_progress)
        if fault:
            raise EngineError(fault)
        return contents

    async def _lay_base(self, contents: Contents, base: Base, held: str) -> None:
        """Puts the config's model beneath an update of only some tensors, if it must be."""
        has_model = held == UNLABELLED and self._engine.initial_weights == self._model
        if not (has_model or self._is_base(held, base)) and self._names.lacking(contents.tensors):
            await self._load(self._model, MIXED)

    @staticmethod
    def _is_base(held: str, base: Base) -> bool:
        return held == base.version != ""

    def _new_salt(self) -> str:
        """Random, since a run can return to a version after other weights have used its salt."""
        return secrets.token_hex(8) if self.keeps_cache else ""

    def _show_path(self, path: str) -> None:
        self.path = path
        self._on_change()

    async def _load(self, path: str, version: str) -> None:
        try:
            await self._engine.load(path, version, keep_cache=self.keeps_cache)
        except (EngineError, asyncio.CancelledError) as error:
            self.tainted |= not isinstance(error, Refused)
            raise

    def _is_sent_to(self, order: WeightsOrder, instance: str) -> bool:
        return instance in order.broadcast.first_ranks and self._broadcast_tried != order.order_id

    @contextmanager
    def _receiving(self, order: WeightsOrder) -> Iterator[None]:
        self._broadcast_tried, self._is_receiving = order.order_id, True
        try:
            yield
        finally:
            self._is_receiving = False

    def _note_progress(self) -> None:
        if self._is_withdrawn and self._deadline and not self._deadline.expired():
            now = asyncio.get_running_loop().time()
            self._deadline.reschedule(now + self._settings.broadcast_grace_s)
