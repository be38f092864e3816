"""Bounds the programs and class agents that are alive on one node."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from rolloutd.inference.interrupt import Interrupted
from rolloutd.inference.rollouts.generation import GroupContext

PATIENCE_S = 2.0
"""After a pause, the groups that go on are leased again within this time of each other."""

_LOOK_EVERY_S = 0.1


class Slots:
    """Rollouts get slots in the order in which they ask, and only while their group is leased.

    A parked group's programs keep theirs, and that could hold up an evaluation for ever. So while
    a rollout waits, parked groups are ended. Their turns are stored, and are replayed later.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._free = asyncio.Semaphore(count)
        self._holders: list[tuple[GroupContext, bool]] = []  # Each with whether it is resumable.
        self._waiting = 0
        self._making_room: asyncio.Task[None] | None = None

    @contextlib.asynccontextmanager
    async def held(self, group: GroupContext, *, resumable: bool) -> AsyncIterator[None]:
        """Raises `Interrupted` if the group leaves this service first."""
        while not await self._acquire(group):
            pass
        self._holders.append((group, resumable))
        try:
            yield
        finally:
            self._holders.remove((group, resumable))
            self._free.release()

    async def _acquire(self, group: GroupContext) -> bool:
        """Gives False if the group's gate closes first."""
        async with group.gate.entry():
            recall = group.gate.closing
        self._waiting += 1
        self._making_room = self._making_room or asyncio.create_task(self._end_parked_groups())
        try:
            async with recall.cutting_short(grace_s=0):
                return await self._free.acquire()
        except Interrupted:
            return False
        finally:
            self._waiting -= 1
            if not self._waiting and self._making_room:
                self._making_room.cancel()
                self._making_room = None

    async def _end_parked_groups(self) -> None:
        """One at a time, first those that lose no tokens, and of those the newest."""
        await asyncio.sleep(PATIENCE_S)
        while True:
            holders = sorted(self._holders, key=lambda holder: holder[1])
            parked = [group for group, _ in holders if group.gate.is_returning]
            is_ending = any(group.interrupt.is_set for group, _ in holders)
            if not is_ending and (old := [g for g in parked if g.gate.closed_s > PATIENCE_S]):
                old[-1].interrupt.set()
            await asyncio.sleep(_LOOK_EVERY_S)
