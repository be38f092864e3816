"""Stores the jobs' tokens and reports, and decides which of those the leading buffer hears."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from copy import deepcopy

from rolloutd.inference.jobs.job import Job
from rolloutd.inference.piece_client import CALL_BYTES, PieceClient
from rolloutd.system.aio import run_together
from rolloutd.v1 import worker_pb2 as pb

_DELAY_S = 0.1  # Rollouts that complete within this time share one call.
_PROGRESS_EVERY_S = 5.0  # The tokens of running rollouts are stored at least this often.
# With more groups than this, a rollout that ends is stored with its group's next progress. The
# room that it leaves is announced after so many changes.
_FEW_GROUPS = _CHANGES_UNANNOUNCED = 16

Guard = Callable[[pb.Lease], AbstractContextManager[None]]


class Uploads:
    """A report is sent only once it and its pieces are stored. Storing needs no leading buffer."""

    def __init__(
        self,
        pieces: PieceClient,
        leased: dict[str, Job],
        guard: Guard,
        announce: Callable[[], None],
    ) -> None:
        """`guard` encloses the making of a report. `announce` has the next message sent."""
        self.pacing = pb.Pacing()
        self._pieces, self._leased, self._guard, self._announce = pieces, leased, guard, announce
        self._changed: dict[Job, bool] = {}  # True if its running rollouts are due too.
        self._due, self._due_at = asyncio.Event(), 0.0
        self._stored: dict[str, pb.Report] = {}  # By lease token: the newest.
        self._unsent: dict[str, None] = {}  # Lease tokens, in the order of their waiting.
        self._unannounced = 0
        self._spent_until = 0.0  # On the monotonic clock. Each report that is not final moves it.

    async def run(self, lease_s: float) -> None:
        await run_together(self._keep_storing(), self._keep_time(lease_s))

    def note(self, job: Job) -> None:
        has_many = len(self._leased) > _FEW_GROUPS
        gather_s = self.pacing.gather_s * has_many
        if job.is_final:
            self._changed.setdefault(job, False)
            self._store_in(gather_s * job.done)
        elif job.is_urgent or not has_many:
            self._changed.setdefault(job, False)
            self._store_in(_DELAY_S)
        else:
            self._unannounced += 1
            if self._unannounced == _CHANGES_UNANNOUNCED:
                asyncio.get_running_loop().call_later(max(_DELAY_S, gather_s), self._announce_room)

    def store_progress(self) -> None:
        self._changed |= {job: True for job in self._leased.values() if job.is_dirty}
        self._due.set()

    def forget(self, lease: pb.Lease) -> None:
        self._stored.pop(lease.token, None)
        self._unsent.pop(lease.token, None)

    def send_again(self) -> None:
        """Earlier reports may have been lost with their stream."""
        self._unsent = dict.fromkeys(self._stored)

    def has_returned(self, token: str) -> bool:
        """The lease's final report has been taken for sending."""
        return token not in self._unsent and token in self._stored and self._stored[token].final

    def take_reports(self) -> list[pb.Report]:
        """All final reports, and as many others as `pacing` allows."""
        now, taken = time.monotonic(), []
        self._unannounced = 0
        self._spent_until = max(self._spent_until, now - _PROGRESS_EVERY_S)
        for token in list(self._unsent):
            report = self._stored[token]
            if not report.final:
                if not self.pacing.reports_per_s or self._spent_until > now:
                    continue
                self._spent_until += 1 / self.pacing.reports_per_s
            del self._unsent[token]
            taken.append(report)
        return taken

    def _store_in(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        if not seconds:
            self._due.set()
        elif not loop.time() < self._due_at <= loop.time() + seconds:
            self._due_at = loop.time() + seconds
            loop.call_later(seconds, self._due.set)

    def _announce_room(self) -> None:
        if self._unannounced >= _CHANGES_UNANNOUNCED:  # Otherwise a message has gone meanwhile.
            self._announce()

    async def _keep_time(self, lease_s: float) -> None:
        while True:
            await asyncio.sleep(min(_PROGRESS_EVERY_S, lease_s / 3))
            self.store_progress()

    async def _keep_storing(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            self._due_at = 0
            await self._store_some()

    async def _store_some(self) -> None:
        writes, reports, size = [], [], 0
        for job in sorted(self._changed, key=lambda job: not job.is_final):
            if size > CALL_BYTES:
                self._due.set()
                break
            progress = self._changed.pop(job)
            with self._guard(job.lease):
                is_leased = job.lease.token in self._leased
                if is_leased and (named := job.report(progress=progress)) is not None:
                    reports.append(report := deepcopy(job.reporter.report))
                    named[job.lease.token] = report.SerializeToString()
                    writes.append((job.reporter.key, named))
                    size += sum(map(len, named.values()))
        await self._pieces.write(writes)
        for report in reports:
            if (token := report.lease.token) in self._leased:
                self._stored[token], self._unsent[token] = report, None
        if any(report.final for report in reports) or self._spent_until < time.monotonic():
            self._announce()
