"""Brings one server's memory and weights to what an order asks, and gives up on one that hangs."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

from rolloutd.config import Config
from rolloutd.inference import metrics
from rolloutd.inference.engines.base import Engine, EngineError, Refused, ServerInfo, Stuck
from rolloutd.inference.workers.folders import hinting_at_sharing
from rolloutd.inference.workers.tensor_names import TensorNames
from rolloutd.v1.buffer_pb2 import Bucket
from rolloutd.v1.worker_pb2 import WeightsOrder


def missed(order: WeightsOrder) -> Refused:
    return Refused(
        f"it missed weights {order.version}, which have no path, so it waits for the next update"
    )


class Loader:
    """Knows what the server cannot say: which memory it has released, and if a load broke off."""

    def __init__(
        self, engine: Engine, config: Config, names: TensorNames, on_change: Callable[[], None]
    ) -> None:
        self.path = ""  # The checkpoint that the server is reading now.
        self.released: set[str] = set()
        self.tainted = False  # A load failed half-way, so the server's label means nothing.
        self.keeps_cache = config.production.keep_cache
        self.cache_salt = self._new_salt()  # All that is cached under it is of the weights held.
        self._engine = engine
        self._settings = config.inference
        self._names = names
        self._on_change = on_change
        self._broadcast_tried = ""  # The id of its order.
        self._deadline: asyncio.Timeout | None = None
        self._is_receiving = self._is_withdrawn = False

    def ranks(self, info: ServerInfo) -> int:
        """The worker's size in a broadcast."""
        return info.ranks

    def broadcast_obstacle(self, info: ServerInfo) -> str:
        return info.broadcast_obstacle

    def check_buckets(self, buckets: Sequence[Bucket], *, whole: bool) -> None:
        """Raises `Refused` if a broadcast of these would not fit. This may block."""
        self._names.check_buckets(buckets, whole=whole)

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
        self, order: WeightsOrder, instance: str, *, is_fresh: bool, whole: bool
    ) -> None:
        """Gives the server the order's weights, from a folder, a broadcast or a new label.

        `is_fresh` says that the server holds the weights that it started with. `whole` says that an
        update of only some tensors must be refused.
        """
        self.cache_salt = self._new_salt()
        with metrics.LOAD_SECONDS.labels(self._engine.name).time():
            await self._take(order, instance, is_fresh=is_fresh, whole=whole)

    async def _take(
        self, order: WeightsOrder, instance: str, *, is_fresh: bool, whole: bool
    ) -> None:
        if is_fresh and order.path == self._engine.initial_weights != "":
            # Loading again would double the start-up, and quantized models cannot load twice.
            await self._engine.relabel(order.version)
        elif order.path:
            self._show_path(order.path)
            must_see = self._engine.sees_our_files
            seen = await asyncio.to_thread(
                self._names.check_folder, order.path, whole=whole, must_see=must_see
            )
            with hinting_at_sharing(not seen):
                await self._load(order.path, order.version)
        elif self._is_sent_to(order, instance):
            self.tainted, rank = True, order.broadcast.first_ranks[instance]
            with self._receiving(order):
                await self._engine.receive(
                    order.broadcast, rank, order.version, self._note_progress
                )
        elif instance in order.relabel_instances:
            await self._engine.relabel(order.version)
        else:
            raise missed(order)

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
