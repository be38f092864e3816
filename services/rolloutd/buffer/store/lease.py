"""The right to schedule a run. Its token fences every write."""

import secrets
from typing import Literal

from redis.asyncio import Redis

from rolloutd.buffer.store import scripts
from rolloutd.buffer.store.connection import StoreError, store_errors
from rolloutd.buffer.store.keys import Keys
from rolloutd.config import Config

_REPLICA_WAIT_MS = 5_000


class RunLease:
    def __init__(self, redis: Redis, config: Config) -> None:
        self.token = ""
        self._redis = redis
        self._key = Keys(config.run).owner
        self._lease_ms = max(1, round(config.production.lease_s * 1000))
        self._process = secrets.token_hex(8)

    async def acquire(self, *, alone: bool = False) -> bool:
        """Tries for the lease, under a new token. `alone` does not wait for a dead holder's."""
        self.token = f"{self._process}:{secrets.token_hex(8)}"
        return await self._run("seize" if alone else "acquire")

    async def renew(self) -> None:
        if not await self._run("renew"):
            raise StoreError("the run's lease ran out")

    async def release(self) -> None:
        await self._run("release")

    async def wait_for_replica(self) -> None:
        """Returns once a replica has all writes so far, if there is a replica."""
        with store_errors():
            if not (await self._redis.info("replication")).get("connected_slaves"):
                return
            # WAIT covers only what its own connection wrote, so write something first.
            async with self._redis.pipeline(transaction=False) as pipe:
                pipe.eval(scripts.LEASE, 1, self._key, "renew", self.token, self._lease_ms)
                pipe.wait(1, _REPLICA_WAIT_MS)
                if not all(await pipe.execute()):
                    raise StoreError(f"no replica confirmed a commit within {_REPLICA_WAIT_MS} ms")

    async def _run(self, action: Literal["acquire", "seize", "renew", "release"]) -> bool:
        with store_errors():
            held = await self._redis.eval(
                scripts.LEASE, 1, self._key, action, self.token, self._lease_ms
            )
        return bool(held)
