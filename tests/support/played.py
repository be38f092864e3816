"""A real buffer with played inference services and a played clock, run one tick at a time.

The order of events depends only on the caller, so a history can be repeated.
"""

import asyncio
import contextlib
from collections import Counter

from rolloutd.buffer.datasets.catalog import Datasets
from rolloutd.buffer.inputs import Inputs
from rolloutd.buffer.loop.mailbox import Mailbox
from rolloutd.buffer.loop.scheduler import Scheduler
from rolloutd.buffer.operations.service_stream import ServiceStream
from rolloutd.buffer.run import Run
from rolloutd.buffer.store.connection import connect
from rolloutd.buffer.store.store import Store
from rolloutd.core import packing, payloads
from rolloutd.inference.jobs.reporter import Reporter
from rolloutd.inference.piece_client import fill_in
from rolloutd.v1 import buffer_pb2, rollout_pb2, worker_pb2
from tests.support.reports import report_of

MOST_TICKS = 500  # Far more than any one event leads to.


def logprob_of(path):
    """The weights in `weights-N` give each token the logprob -N."""
    return -int(path.rpartition("-")[2])


class WatchedMailbox(Mailbox):
    """It knows whether the one call waits for a tick, and whether anything has asked for one."""

    def __init__(self):
        super().__init__()
        self.waiting, self.woken = asyncio.Event(), False

    def wake(self):
        self.woken = True
        super().wake()

    async def apply(self, change):
        return await self._watch(super().apply(change))

    async def until(self, condition, timeout):
        return await self._watch(super().until(condition, timeout=None))

    async def _watch(self, wait):
        self.waiting.set()
        try:
            return await wait
        finally:
            self.waiting.clear()


class Service:
    """It speaks the worker protocol. Each turn of work adds one token to each open rollout."""

    def __init__(self, name, buffer):
        self.name, self._buffer = name, buffer
        self.jobs = {}  # Lease token -> assignment, as this service has advanced it.
        self.void = []  # Reports under leases that have ended, to send later.
        self._reporters = {}  # By lease token.
        self._weights, self._in_force = worker_pb2.WeightsOrder(), worker_pb2.InForce()

    def connect(self):
        self._stream = ServiceStream(self._buffer.scheduler, self.name)
        self._outbox = self._stream._outbox
        leases = [job.lease for job in self.jobs.values()]
        self.send(hello=worker_pb2.Hello(service_id=self.name, leases=leases))

    def disconnect(self):
        self._buffer.scheduler.fleet.receive(self.name, self._outbox, None)

    def send(self, **message):
        status = buffer_pb2.WorkerStatus(
            name=self.name, instance=self.name, state="ready", weights_version=self._weights.version
        )
        workers = [worker_pb2.WorkerClaim(status=status, capacity=6)]
        request = worker_pb2.WorkRequest(workers=workers, **message)
        self._buffer.scheduler.fleet.receive(self.name, self._outbox, request)
        self._buffer.scheduler.mailbox.wake()

    async def _fetch(self, job):
        stored = (job.prompt, *job.rollouts)
        names = [payloads.piece_names(one.name, one.more) for one in stored]
        get = self._buffer.scheduler.store.pieces.get
        fill_in(job, [(await get([(job.key, own)]))[0] if own else [] for own in names])

    async def obey(self):
        while not self._outbox.empty() and (message := self._outbox.get_nowait()):
            assert not message.unstored
            for lease in message.settled:
                if lease.token in self.jobs:
                    self._buffer.seen["voided leases"] += 1
                    self._report(lease.token, "complete", final=True)
            returned = (*message.recalled, *message.dropped)  # A held lease goes back either way.
            if recalled := [lease.token for lease in returned if lease.token in self.jobs]:
                self._buffer.seen["recalls"] += 1
                for token in recalled:
                    self.work(token, "partly", final=True)
            if message.weights.version not in ("", self._weights.version):
                self._weights = message.weights
                self.send()
            if message.HasField("in_force") and message.in_force != self._in_force:
                for token in [token for token, job in self.jobs.items() if job.fixed_weights]:
                    self.work(token, "partly", final=True)
                if message.in_force.version:
                    self._buffer.seen["leases held through an update"] += len(self.jobs)
                    self._in_force, self._path = message.in_force, self._weights.path
            for job in message.assignments:
                assert self._in_force.version == self._weights.version
                self._reporters[job.lease.token] = Reporter(job)
                await self._fetch(job)
                self.jobs[job.lease.token] = job

    def work(self, token, outcome, *, final=False):
        """`outcome` is "partly", "complete", "filter" or "fail"."""
        group = self.jobs[token].group
        outcome = "complete" if outcome == "filter" and self.jobs[token].skip_filter else outcome
        rollouts, report = self._report(token, outcome, final=final or outcome != "partly")
        made = self._buffer.made[group.task_name]
        made["produced_tokens"] += len(rollouts)
        made["produced_samples"] += sum(r.HasField("reward") for r in rollouts)
        made["failed_samples"] += len(group.rollouts) * (outcome == "fail")
        made["filtered_samples"] += len(group.rollouts) * (outcome == "filter")
        self.send_reports([report])

    def send_reports(self, pairs):
        """Takes reports, each with its pieces. Those are written before the next tick."""
        self._buffer.unwritten += [pieces for _, pieces in pairs]
        self.send(reports=[report for report, _ in pairs])

    def _report(self, token, outcome, *, final):
        job = self.jobs[token]
        step = self._in_force.model_step
        rollouts = [r for r in job.group.rollouts if r.status != rollout_pb2.STATUS_COMPLETED]
        for rollout in rollouts:
            steps = [*packing.unpack_runs(rollout.response_model_steps), step]
            rollout.response_ids = packing.pack_ids([rollout.rollout_id] * len(steps))
            rollout.logprobs += packing.pack_logprobs([logprob_of(self._path)])
            rollout.response_model_steps.CopyFrom(packing.pack_runs(steps))
            rollout.response_mask.CopyFrom(packing.pack_runs([1] * len(steps)))
            if outcome == "fail":
                rollout.status, rollout.error = rollout_pb2.STATUS_FAILED, "played"
            elif outcome != "partly" or rollout is not rollouts[-1]:
                rollout.status = rollout_pb2.STATUS_COMPLETED
                rollout.finish_reason, rollout.reward = rollout_pb2.FINISH_REASON_STOP, 1
        reporter = self._reporters[token]
        report = report_of(reporter, rollouts, final=final, filtered=outcome == "filter")
        if final:
            del self.jobs[token]
            self.void.append(report)
        return rollouts, report


class Buffer:
    def __init__(self, runner, redis_url, config, model, seen):
        self.wait, self.seen, self.now = runner.run, seen, 0.0
        self.made = {task.name: Counter() for task in config.all_tasks}  # Under valid leases.
        self.services = [Service("first", self)]
        self.unwritten = []
        self._stack = contextlib.AsyncExitStack()
        database = self.wait(self._stack.enter_async_context(connect(redis_url, config.run)))
        self._store, self._inputs = Store(database, config), Datasets(config, model)

    def close(self):
        self.wait(self._stack.aclose())

    @property
    def ledger(self):
        return self.scheduler.ledger

    @property
    def jobs(self):
        return [(service, token) for service in self.services for token in service.jobs]

    def load(self):
        assert self.wait(self._store.lease.acquire())
        return self.wait(self._store.load())

    def lead(self, ledger):
        inputs = self._inputs
        ledger.fingerprints = inputs.fingerprints
        self.scheduler = scheduler = Scheduler(
            self._store, ledger, inputs.sources, lambda: self.now, mailbox=WatchedMailbox()
        )
        self.run = Run(scheduler, Inputs(inputs, filters=None))
        for service in self.services:
            service.connect()
        self.settle()

    @contextlib.contextmanager
    def one_service_away(self):
        """A second service, if there is one, hears nothing in the block, and keeps its jobs."""
        away = self.services[1:]
        for service in away:
            service.disconnect()
        self.settle()
        yield
        for service in away:
            self.seen["leases held through a rewind"] += len(service.jobs)
            service.connect()
        self.settle()

    def collect(self):
        self.call(self.scheduler.sweeper.collect())
        self.wait(self.scheduler.sweeper.sweep())

    def settle(self):
        """Ticks until nothing more happens by itself."""
        self.wait(self._settle(None))

    def call(self, coroutine, when_stuck=lambda: False):
        """Runs a call to its end. It is cancelled if it waits, and `when_stuck` does nothing."""

        async def run():
            task = asyncio.create_task(coroutine)
            await self._settle(task)
            while not task.done() and when_stuck():
                await self._settle(task)
            if not task.done():
                task.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await task
                await self._settle(None)
                raise TimeoutError(self.scheduler.progress.waiting_for)
            return task.result()

        return self.wait(run())

    async def _settle(self, task):
        mailbox = self.scheduler.mailbox
        mailbox.wake()
        for _ in range(MOST_TICKS):
            await asyncio.sleep(0)  # A call that was answered goes on, up to its next wait.
            if task and not (task.done() or mailbox.waiting.is_set()):
                waiting = asyncio.create_task(mailbox.waiting.wait())
                await asyncio.wait([task, waiting], return_when=asyncio.FIRST_COMPLETED)
                waiting.cancel()
            if reads := [a.reading for a in self.scheduler.read_ahead.values() if a.reading]:
                await asyncio.wait(reads)
                await asyncio.sleep(0)  # A read that has just ended wakes the loop.
            if not mailbox.woken:
                return
            mailbox.woken = False
            while self.unwritten:
                await self._store.pieces.write(self.unwritten.pop(0))
            await self.scheduler.tick()
            await self.scheduler.sweeper.sweep()
            for service in self.services:
                await service.obey()
        raise AssertionError("the scheduler never comes to rest")
