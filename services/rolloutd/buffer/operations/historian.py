"""Has the backlog written to the history, and gives up what would come to hold up a batch."""

import asyncio
import logging
import math
import time
from functools import partial
from itertools import islice

from rolloutd.buffer.loop.scheduler import Scheduler
from rolloutd.buffer.rules import history
from rolloutd.buffer.writing.jobs import Reply, WriteHistory
from rolloutd.buffer.writing.link import Link
from rolloutd.redaction import redact
from rolloutd.system.aio import run_together, wait_for_event
from rolloutd.system.cores import usable_cores

log = logging.getLogger(__name__)

PART_BYTES = 32 << 20
_JOB_S = 600
_MOST_WRITERS = 16  # Unless the config asks for more.
PAUSE_S = 1.0
_REWRITTEN_BYTES_A_S = 1 << 20  # This holds the rewriting of the newest file to 2% of a core.
_LAST_WRITE_S, _LOG_EVERY_S = 15, 60


class Historian:
    """No call and no tick waits for it. Entries leave the backlog once they are in a file.

    A job has a part for each writer, if so many wait. So the faster the run, the more are at work.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self.lost_rollouts = 0  # Under this leader.
        self.error = ""  # Why the last write failed.
        self._ledger, self._mailbox = scheduler.ledger, scheduler.mailbox
        self._backlog, config = self._ledger.backlog, self._ledger.config
        self._location = config.history_location or ""
        self._max_bytes = config.history.max_gb * 1e9 if config.history else 0
        spare_cores = max(1, min(usable_cores() - 1, _MOST_WRITERS))
        self._writers = (config.history and config.history.writers) or spare_cores
        self._link = Link(scheduler.store, config.run)
        self._being_written: list[str] = []
        self._awaited = 0  # The number of the last entry that a reader has waited for.
        self._hurry = asyncio.Event()
        self._logged_at: dict[str, float] = {}

    async def run(self) -> None:
        """Call `finish` or `close` afterwards."""
        await run_together(self._keep_writing(), self._keep_within_bound())

    async def close(self) -> None:
        await self._link.close()

    async def catch_up(self, timeout: float) -> str:
        """Returns once all that has ended so far is in the files. Otherwise gives the reason."""
        if self._backlog.entries:
            self._awaited = last = next(reversed(self._backlog.entries.values())).number
            self._hurry.set()
            await self._mailbox.until(lambda: self.error or self._first_number() > last, timeout)
            if self._first_number() <= last:
                return self.error or "the newest rollouts are still being written"
        return ""

    async def finish(self) -> None:
        """Writes what is left when the buffer stops. The next leader finds that it is written."""
        try:
            await self.close()  # The process may be stuck, and there is time for only one try.
            async with asyncio.timeout(_LAST_WRITE_S):
                while self._backlog.entries and (written := (await self._write()).written):
                    self._backlog.remove(written)
        except OSError as error:
            log.warning("the history's last rollouts wait in Redis for the next buffer: %r", error)
        finally:
            await self.close()

    async def _keep_writing(self) -> None:
        while True:
            if await self._mailbox.until(lambda: bool(self._backlog.entries), timeout=60):
                await self._pause(await self._try_to_write())

    async def _try_to_write(self) -> float:
        """Gives the seconds for which more entries may gather."""
        try:
            reply = await self._write()
            self._note_loss(reply.lost_rollouts, reply.why_lost)
            if self.error:
                log.info("the history is written again")
            self.error = ""
            await self._mailbox.apply(partial(self._backlog.remove, reply.written))
        except OSError as error:
            self.error = redact(f"cannot write the history to {self._location}: {error}")
            self._log("write", self.error)
            await asyncio.sleep(2 * PAUSE_S)
            return 0
        finally:
            self._being_written = []
        return PAUSE_S * max(1, reply.growing_bytes / _REWRITTEN_BYTES_A_S)

    async def _write(self) -> Reply:
        self._being_written = names = self._oldest(self._writers)
        job = WriteHistory(self._location, self._max_bytes, names, PART_BYTES, self._writers)
        return await self._link.write(job, _JOB_S)

    def _oldest(self, parts: int) -> list[str]:
        oldest = islice(history.in_parts(self._backlog.entries.values(), PART_BYTES), parts)
        return [entry.name for part in oldest for entry in part]

    async def _pause(self, seconds: float) -> None:
        """It ends early for a reader, for a whole part, or when Redis needs the room."""
        end = time.monotonic() + seconds
        while time.monotonic() < end and len(self._oldest(1)) == len(self._backlog.entries):
            await wait_for_event(self._hurry, PAUSE_S)
            if self._ledger.redis_full or self._first_number() <= self._awaited:
                return

    def _first_number(self) -> float:
        return next((entry.number for entry in self._backlog.entries.values()), math.inf)

    async def _keep_within_bound(self) -> None:
        ledger = self._ledger
        while True:
            began = time.monotonic()
            lost = history.past_bound(ledger, time.time(), set(self._being_written))
            spent_s = time.monotonic() - began
            if lost:
                reason = self.error or ("Redis is full" if ledger.redis_full else "writing is slow")
                count = await self._mailbox.apply(partial(history.give_up, ledger, lost, reason))
                self._note_loss(count, reason)
            await asyncio.sleep(max(PAUSE_S, 50 * spent_s))  # A long backlog is slow to walk.

    def _note_loss(self, rollouts: int, reason: str) -> None:
        if rollouts:
            self.lost_rollouts += rollouts
            self._log("loss", f"the history has lost {self.lost_rollouts} rollouts: {reason}")

    def _log(self, topic: str, text: str) -> None:
        if time.monotonic() >= self._logged_at.get(topic, -_LOG_EVERY_S) + _LOG_EVERY_S:
            self._logged_at[topic] = time.monotonic()
            log.error("%s", text)
