"""Deletes the pieces that no record names."""

import asyncio
import time
from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

from rolloutd.buffer.loop.holds import Holds
from rolloutd.buffer.loop.mailbox import Mailbox
from rolloutd.buffer.loop.staging import Staging
from rolloutd.buffer.loop.unwritten import Unwritten
from rolloutd.buffer.state.ledger import Commit, Ledger
from rolloutd.buffer.state.records import GroupRecord
from rolloutd.buffer.store.store import Store
from rolloutd.system.aio import run_together, wait_for_event

COLLECT_EVERY_S = 600.0
_SWEEP_EVERY_S = 0.1
_KEYS_AT_ONCE = 1_000


class _Unused(NamedTuple):
    since: float
    key: str
    names: Sequence[str] | None  # None stands for all.


class Sweeper:
    """Names are never used twice, so a piece that is unused once stays so.

    - A piece is deleted only when the commit that gave it up has reached a replica of Redis. A
      failover therefore brings back no record whose pieces are gone.
    - What a commit gives up is deleted at once. What a dead process or a void lease has left behind
      is found by `collect`.
    - It spares what a reader `holds`, what is in `staging`, and all under a group's key while the
      history's backlog has an entry for it.
    """

    def __init__(self, store: Store, ledger: Ledger, mailbox: Mailbox) -> None:
        self._store, self._ledger, self._mailbox = store, ledger, mailbox
        self._unused: deque[_Unused] = deque()
        self._stirred = asyncio.Event()
        self._unwritten = Unwritten(ledger.backlog.entries)
        self._put_off: dict[str, list[_Unused]] = {}  # By key, until the history has read it.
        self.holds = Holds(self._stirred.set)
        self.staging = Staging(ledger, lambda key: self._discard(key, None))

    async def run(self) -> None:
        await run_together(self._keep_sweeping(), self._keep_collecting())

    def note_commit(self, changes: Commit, listed: dict[str, set[str]]) -> None:
        """Call it after the commit. `listed` has all names under some keys, from before it."""
        for key in self._unwritten.follow(changes.unwritten):
            for unused in self._put_off.pop(key, ()):
                self._discard(key, unused.names)
        owners = {new.key: new for _, new in changes.groups.values() if new}
        known = {key: set(named) for key, named in changes.pieces.items()} | listed
        for old, _ in changes.groups.values():
            if old and old.key not in owners:
                self._discard(old.key, None)
            elif old and not _keeps_all(old, owners[old.key]):
                known.setdefault(old.key, set()).update(old.payloads)
        for key, names in known.items():
            if key in owners:
                self._discard(key, _unused_of(owners[key], names))
            elif key in changes.pieces:  # Its group came and went within one tick.
                self._discard(key, None)

    async def sweep(self) -> None:
        held_since = self.holds.since
        count = sum(unused.since < held_since for unused in self._unused)
        if count:
            await self._store.wait_for_replica()
        for left in range(count, 0, -_KEYS_AT_ONCE):
            part = [self._unused.popleft() for _ in range(min(left, _KEYS_AT_ONCE))]
            for unused in part:
                if unused.key in self._unwritten:
                    self._put_off.setdefault(unused.key, []).append(unused)
            free = [(key, names) for _, key, names in part if key not in self._unwritten]
            await self._store.pieces.delete(free)

    async def collect(self) -> None:
        """Compares all that Redis holds with the records."""
        pieces, groups = self._store.pieces, self._ledger.groups
        self.staging.change_ticket()
        keys = {key for key in await pieces.keys() if not self.staging.spares(key)}
        owners = {group.key: group.group_id for group in groups.values()}
        found: dict[str, list[str] | None] = dict.fromkeys(keys - owners.keys())
        owned = list(keys & owners.keys())
        for start in range(0, len(owned), _KEYS_AT_ONCE):
            for key, names in (await pieces.names(owned[start : start + _KEYS_AT_ONCE])).items():
                if (group := groups.get(owners[key])) and group.key == key:
                    found[key] = _unused_of(group, names)
        # The ledger may be ahead of Redis, or another process may lead and have written these.
        await self._mailbox.apply(lambda: None)
        await self._store.lease.renew()
        for key, unused in found.items():
            self._discard(key, unused)

    def _discard(self, key: str, names: Sequence[str] | None) -> None:
        if names is None or names:
            self._unused.append(_Unused(time.monotonic(), key, names))
            self._stirred.set()

    async def _keep_sweeping(self) -> None:
        while True:
            await wait_for_event(self._stirred, 1)
            await self.sweep()
            await asyncio.sleep(_SWEEP_EVERY_S)

    async def _keep_collecting(self) -> None:
        while True:
            await self.collect()
            await asyncio.sleep(COLLECT_EVERY_S)


def _keeps_all(old: GroupRecord, new: GroupRecord) -> bool:
    kept = {rollout.payload for rollout in new.rollouts}
    return all(not rollout.payload or rollout.payload in kept for rollout in old.rollouts)


def _unused_of(group: GroupRecord, names: Collection[str]) -> list[str]:
    """What was written under a lease that still holds may yet be named."""
    unnamed = set(names).difference(group.payloads)
    return [name for name in unnamed if not (group.lease and name.startswith(group.lease.token))]
