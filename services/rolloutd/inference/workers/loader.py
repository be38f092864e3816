"""Brings one server's memory and weights to what an order asks, and gives up on one that hangs."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from rolloutd.config.services import Inference
from rolloutd.inference import metrics
from rolloutd.inference.engines.base import Engine, EngineError, Refused, Stuck
from rolloutd.inference.workers.tensor_names import NOT_SHARED, TensorNames
from rolloutd.v1.worker_pb2 import WeightsOrder


class Loader:
    """Knows what the server cannot say: which memory it has released, and if a load broke off."""

    def __init__(
        self, engine: Engine, settings: Inference, names: TensorNames, on_change: Callable[[], None]
    ) -> None:
        self.path = ""  # The checkpoint that the server is reading now.
        self.released: set[str] = set()
        self.tainted = False  # A load failed half-way, so the server's label means nothing.
        self._engine = engine
        self._settings = settings
        self._names = names
        self._on_change = on_change
        self._broadcast_tried = ""  # The id of its order.
        self._deadline: asyncio.Timeout | None = None
        self._is_receiving = self._is_withdrawn = False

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
        """`is_fresh` if the server holds what it started with. `whole` if a part will not do."""
        with metrics.LOAD_SECONDS.labels(self._engine.name).time():
            if is_fresh and order.path == self._engine.initial_weights != "":
                # Loading again would double the start-up, and quantized models cannot load twice.
                await self._engine.relabel(order.version)
            elif order.path:
                await self._load(order.path, order.version, whole=whole)
            elif (
                instance in order.broadcast.first_ranks and self._broadcast_tried != order.order_id
            ):
                await self._receive(order, order.broadcast.first_ranks[instance])
            elif instance in order.relabel_instances:
                await self._engine.relabel(order.version)
            else:
                raise Refused(
                    f"it missed weights {order.version}, which have no path, so it waits for the "
                    "next update"
                )

    async def _load(self, path: str, version: str, *, whole: bool) -> None:
        self.path = path
        self._on_change()
        seen = await asyncio.to_thread(
            self._names.check_folder, path, whole=whole, must_see=self._engine.sees_our_files
        )
        try:
            await self._engine.load(path, version)
        except Refused as refusal:
            raise Refused(f"{refusal}{'' if seen else f' {NOT_SHARED}'}") from None
        except (EngineError, asyncio.CancelledError):
            self.tainted = True
            raise

    async def _receive(self, order: WeightsOrder, first_rank: int) -> None:
        self._broadcast_tried, self.tainted, self._is_receiving = order.order_id, True, True
        try:
            await self._engine.receive(
                order.broadcast, first_rank, order.version, self._note_progress
            )
        finally:
            self._is_receiving = False

    def _note_progress(self) -> None:
        if self._is_withdrawn and self._deadline and not self._deadline.expired():
            now = asyncio.get_running_loop().time()
            self._deadline.reschedule(now + self._settings.broadcast_grace_s)
