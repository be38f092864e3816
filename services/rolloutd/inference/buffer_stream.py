"""The stream to the buffer: leases in, reports out. Work goes on while it is broken."""

import asyncio
import contextlib
import itertools
import logging
import secrets
import socket
from collections.abc import Coroutine, Iterator
from copy import deepcopy
from typing import Any

import grpc

from rolloutd.config import Config
from rolloutd.core import payloads
from rolloutd.errors import SetupError, brief
from rolloutd.inference.jobs.held import Jobs
from rolloutd.inference.jobs.job import Resources
from rolloutd.inference.jobs.uploads import Uploads
from rolloutd.inference.piece_client import PieceClient, fill_in
from rolloutd.inference.reloads import Reloads
from rolloutd.inference.workers.admission import with_queue
from rolloutd.inference.workers.offers import reply_to
from rolloutd.redaction import redact
from rolloutd.system.aio import keep_cancellation, run_together, wait_for_event
from rolloutd.system.channels import Target, split_addresses
from rolloutd.v1 import worker_pb2 as pb
from rolloutd.v1.worker_pb2_grpc import WorkerServiceStub

log = logging.getLogger(__name__)

Stream = grpc.aio.StreamStreamCall[Any, Any]

_RECONNECT_S = 0.2
_FAILURES_WORTH_A_WARNING = 5  # Fewer are normal while the buffer starts.
_LAST = 2**32 - 1  # The number of a report that no other follows.
_HAND_BACK_S = 5
_REFUSALS = ("INVALID_ARGUMENT", "UNIMPLEMENTED", "UNAUTHENTICATED", "PERMISSION_DENIED")


def target_of(config: Config, addresses: str) -> Target:
    """How an inference service reaches the buffer."""
    tls = config.tls
    return Target(
        split_addresses(addresses),
        token=config.token.get_secret_value() if config.token else None,
        tls=(tls.ca or True) if tls else False,
        silence_s=config.shortest_lease_s,  # In time to reach a standby with its leases.
        server_name=tls.server_name if tls else None,
    )


class BufferStream:
    """The service's one connection to the buffer, which it opens again whenever it breaks.

    A job stays until the buffer has settled its lease, and is reported again on each new stream.
    So a report is never lost, and the buffer ignores one that it has already applied.
    """

    def __init__(self, addresses: str, reloads: Reloads, dirty: asyncio.Event) -> None:
        """`dirty` is set whenever the buffer should hear from this service."""
        config = reloads.current.resources.config
        self._target = target_of(config, addresses)
        self._reloads = reloads
        self._dirty = dirty
        self._service_id = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self._pieces = PieceClient(self._target, config.run)
        self._jobs = Jobs(lambda job: self._uploads.note(job))
        self._uploads: Uploads = Uploads(
            self._pieces, self._jobs.leased, self._failing_alone, dirty.set
        )
        self._running: set[asyncio.Task[None]] = set()
        self._notices: list[pb.Report] = []  # Stored nowhere. A hello makes up for a lost one.
        self._offer_replies: list[pb.OfferReply] = []
        self._all_settled = asyncio.Event()
        self._greeted = asyncio.Event()  # The buffer has answered on the current stream.
        self._failures = 0  # Streams in a row.
        self._claims: list[pb.WorkerClaim] = []  # As last sent on this stream, without the load.
        self._leaving = False

    @property
    def connected(self) -> bool:
        return self._greeted.is_set()

    @property
    def _resources(self) -> Resources:
        return self._reloads.current.resources

    async def run(self) -> None:
        lease_s = self._resources.config.shortest_lease_s
        try:
            async with self._pieces.connected():
                await run_together(self._uploads.run(lease_s), self._stay_connected())
        finally:
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)
            await self._reloads.close()

    async def hand_back(self) -> None:
        """Offers no more room, and returns every lease with its tokens."""
        self._leaving = True
        self._dirty.set()
        self._jobs.interrupt_all()
        if self._jobs.leased and self._greeted.is_set():
            self._all_settled.clear()
            await wait_for_event(self._all_settled, _HAND_BACK_S)
        if self._jobs.leased:
            log.warning("leaving %d groups for their leases to run out", len(self._jobs.leased))

    async def _stay_connected(self) -> None:
        target = self._target
        for address in itertools.cycle(target.addresses):
            # A new channel each time, as a load balancer may now point at another buffer.
            async with target.open_async(address) as channel:
                stream = WorkerServiceStub(channel).Work(metadata=target.metadata)
                with keep_cancellation():
                    await self._run_stream(stream, address)
            await asyncio.sleep(_RECONNECT_S / len(target.addresses))

    async def _run_stream(self, stream: Stream, address: str) -> None:
        try:
            await run_together(self._receive_loop(stream, address), self._send_loop(stream))
        except grpc.aio.AioRpcError as error:
            trouble = error.details() or error.code().name
            if error.code().name == "INVALID_ARGUMENT" and await self._catch_up():
                log.info("reloaded the config, as %s refused the one before: %s", address, trouble)
            elif error.code().name in _REFUSALS:
                raise SetupError(f"{address} refused this service: {trouble}") from None
            self._failures += 1
            if self._failures == _FAILURES_WORTH_A_WARNING:
                log.warning("waiting for the buffer at %s: %s", address, trouble)
        finally:
            self._greeted.clear()
            stream.cancel()
            await self._reloads.end(use=False)

    async def _catch_up(self) -> bool:
        """This service may have missed a reload. Gives whether its files have changed."""
        found = dict((await self._reloads.prepare()).fingerprint)
        has_changed = found not in ({}, self._reloads.current.fingerprint)
        await self._end_reload(use=has_changed)
        return has_changed

    async def _end_reload(self, *, use: bool) -> None:
        if use:  # A parked job would go on with its old judge.
            self._jobs.interrupt_all()
        await self._reloads.end(use=use)

    async def _receive_loop(self, stream: Stream, address: str) -> None:
        async for message in stream:
            if not self._greeted.is_set():
                log.info("working for the buffer at %s", address)
                self._greeted.set()
                self._failures, self._pieces.leader = 0, address
            await self._handle(message)

    async def _handle(self, message: pb.WorkResponse) -> None:
        if message.HasField("weights"):
            for worker in self._resources.workers:
                worker.follow(deepcopy(message.weights))
            self._dirty.set()
        if message.HasField("typical_pace"):
            for worker in self._resources.workers:
                worker.health.typical_pace = deepcopy(message.typical_pace)
        for lease in message.settled:
            job = self._jobs.leased.get(lease.token)
            if job and job.parked and not self._uploads.has_returned(lease.token):
                # Only a buffer that knows of a parked job will ever drop it.
                self._notices.append(pb.Report(lease=lease, parked=job.parked))
                self._dirty.set()
            self._jobs.settle(lease)
            self._uploads.forget(lease)
        for lease in message.recalled:
            self._jobs.recall(lease)
        for lease in message.dropped:
            self._jobs.drop(lease)
        for lease in message.unstored:
            if job := self._jobs.leased.get(lease.token):
                self._uploads.forget(lease)
                job.write_again()
        if message.HasField("pacing"):
            self._uploads.pacing.CopyFrom(message.pacing)
        if message.HasField("in_force"):
            self._jobs.follow(message.in_force)
            self._uploads.store_progress()
        if message.HasField("reloaded"):
            await self._end_reload(use=message.reloaded)
        new = [one for one in message.assignments if not self._jobs.resume(one)]
        for assignment, pieces in zip(new, await self._pieces.read(new), strict=True):
            with self._failing_alone(assignment.lease):
                fill_in(assignment, pieces)
                self._start(self._jobs.add(assignment, self._resources).run())
        if self._leaving:
            self._jobs.interrupt_all()
        for offer in message.offers:
            self._start(self._reply(offer))
        if not self._jobs.leased:
            self._all_settled.set()

    @contextlib.contextmanager
    def _failing_alone(self, lease: pb.Lease) -> Iterator[None]:
        """A group that cannot be handled fails. Otherwise it would end each service in turn."""
        try:
            yield
        except Exception as error:
            cause = f"an inference service cannot handle the group: {brief(error)}"
            log.exception("group %d failed: %s", lease.group_id, cause)
            self._jobs.abandon(lease)
            self._uploads.forget(lease)
            self._notices.append(pb.Report(lease=lease, number=_LAST, final=True, error=cause))
            self._dirty.set()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)

    async def _reply(self, offer: pb.Offer) -> None:
        workers = self._resources.workers
        if offer.reload:
            reply = await self._reloads.prepare(offer.trials)
        else:
            reply = await reply_to(offer, workers)
        reply.offer_id = offer.offer_id
        self._offer_replies.append(reply)
        self._dirty.set()

    async def _send_loop(self, stream: Stream) -> None:
        config = self._resources.config
        leases = [job.lease for job in self._jobs.leased.values()]
        hello = pb.Hello(
            run=config.run,
            service_id=self._service_id,
            leases=leases,
            fingerprint=self._reloads.current.fingerprint,
            parked=self._jobs.parked,
            protocol=payloads.PROTOCOL,
        )
        # A failed write does not say why. The listener gets the stream's status, and ends both.
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await stream.write(pb.WorkRequest(hello=hello))
            await self._greeted.wait()  # Writing into a refusal would hide its reason.
            self._uploads.send_again()
            self._claims = []
            while True:
                await stream.write(self._next_message())
                await wait_for_event(self._dirty, min(1, config.shortest_lease_s / 5))
        await asyncio.Future()

    def _next_message(self) -> pb.WorkRequest:
        workers = () if self._leaving else self._resources.workers
        before, self._claims = self._claims, [worker.claim() for worker in workers]
        message = pb.WorkRequest(workers=self._claims, only_load_changed=before == self._claims)
        message.offer_replies.extend(self._offer_replies)
        self._offer_replies.clear()
        for worker, claim in zip(workers, message.workers, strict=True):
            worker.add_load(claim)
            claim.status.error = redact(claim.status.error)
        message.outages.update({name: redact(text) for name, text in self._outages().items()})
        message.reports.extend(self._uploads.take_reports())
        message.reports.extend(self._notices)
        self._notices.clear()
        leased = self._jobs.leased.items()
        jobs = [job for token, job in leased if not self._uploads.has_returned(token)]
        counts = message.rollouts
        counts.in_tools = sum([job.in_tools for job in jobs])
        counts.in_judges = sum([job.in_judges for job in jobs])
        counts.ended = sum([job.ended for job in jobs])
        if capped := [name for name, agent in self._resources.agents.items() if agent.takes_slot]:
            counts.capped_tasks.extend(capped)
            counts.cap = with_queue(self._resources.host.slots.count)
            counts.capped_ended = sum([job.ended for job in jobs if job.task_name in capped])
        return message

    def _outages(self) -> dict[str, str]:
        teachers = self._resources.teachers.items()
        down = {
            name: f"the teacher of task {name} ({one.fault})" for name, one in teachers if one.fault
        }
        jobs = self._jobs.leased.values()
        agents = {job.task_name: job.outage for job in jobs if job.outage}
        return agents | self._resources.host.outages | self._resources.plugins.outages | down
