"""The right to schedule a run. Its token fences every write.

Redis times it by the wall clock, so a jump forward on Redis's machine ends it. A buffer then takes
it again at once, and loses nothing.
"""

import secrets
from typing import Literal

from rolloutd.buffer.store import scripts
from rolloutd.buffer.store.connection import Database, StoreError, store_errors
from rolloutd.buffer.store.keys import Keys
from rolloutd.config import Config

_RAN_OUT = "the run's lease ran out"


class RunLease:
    def __init__(self, database: Database, config: Config) -> None:
        self.token = ""
        self._database = database
        self._keys = Keys(config.run)
        self._lease_ms = max(1, round(config.production.lease_s * 1000))
        self._process = secrets.token_hex(8)

    async def acquire(self, *, alone: bool = False) -> bool:
        """Tries for the lease, under a new token. With `alone`, a dead holder's is taken."""
        self.token = f"{self._process}:{secrets.token_hex(8)}:{self._lease_ms}"
        return await self._run("seize" if alone else "acquire")

    async def renew(self) -> None:
        if not await self._run("renew"):
            raise StoreError(_RAN_OUT)

    async def release(self) -> None:
        await self._run("release")

    async def confirm(self, commit: int) -> None:
        """Returns once a replica has this commit, or no replica is in step with Redis."""
        # A wait covers only what its own connection wrote, so it follows a renewal. After a
        # failover, that may reach a primary that has the lease and lacks the commit.
        renew = ("EVAL", scripts.LEASE, 1, self._keys.owner, "renew", self.token)
        with store_errors():
            held, last = await self._database.run(
                [renew, ("GET", self._keys.sequence)], durable=True
            )
        if not held:
            raise StoreError(_RAN_OUT)
        if int(last or 0) < commit:
            raise StoreError(f"Redis has lost commits after number {int(last or 0)}")

    async def _run(self, action: Literal["acquire", "seize", "renew", "release"]) -> bool:
        with store_errors():
            held = await self._database.records.eval(
                scripts.LEASE, 1, self._keys.owner, action, self.token
            )
        return bool(held)
