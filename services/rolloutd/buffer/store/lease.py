"""The right to schedule a run. Its token fences every write."""

import logging
import re
import secrets
from typing import Literal

from redis.asyncio import Redis

from rolloutd.buffer.store import scripts
from rolloutd.buffer.store.connection import StoreError, store_errors
from rolloutd.buffer.store.keys import Keys
from rolloutd.config import Config

log = logging.getLogger(__name__)

_REPLICA_WAIT_MS = 1_000
_REPLICA_TRIES = 90  # By default, Redis drops a replica that has been silent for 60 s.
_RAN_OUT = "the run's lease ran out"


class RunLease:
    def __init__(self, redis: Redis, config: Config) -> None:
        self.token = ""
        self._redis = redis
        self._key = Keys(config.run).owner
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

    async def wait_for_replica(self) -> None:
        """Returns once a replica has all writes so far, or no replica is in step with Redis."""
        with store_errors():
            for tries in range(_REPLICA_TRIES):
                if not (offsets := await self._replica_offsets()) or await self._is_confirmed():
                    return
                if not any(offsets):  # A replica is online, at offset 0, as it loads its snapshot.
                    return
                if tries == 1:
                    log.warning("no replica has confirmed the last commit yet; the run waits")
        raise StoreError(f"no replica confirmed a commit in {_REPLICA_TRIES} tries")

    async def _replica_offsets(self) -> list[int]:
        """Leaves out the replicas that still wait for their snapshot."""
        info = await self._redis.info("replication")
        replicas = (value for key, value in info.items() if re.fullmatch(r"slave\d+", key))
        return [replica["offset"] for replica in replicas if replica["state"] == "online"]

    async def _is_confirmed(self) -> bool:
        # WAIT covers only what its own connection wrote, so write something first.
        async with self._redis.pipeline(transaction=False) as pipe:
            pipe.eval(scripts.LEASE, 1, self._key, "renew", self.token)
            pipe.wait(1, _REPLICA_WAIT_MS)
            held, replicas = await pipe.execute()
        if not held:
            raise StoreError(_RAN_OUT)
        return bool(replicas)

    async def _run(self, action: Literal["acquire", "seize", "renew", "release"]) -> bool:
        with store_errors():
            held = await self._redis.eval(scripts.LEASE, 1, self._key, action, self.token)
        return bool(held)
