"""An inference service's stream, between the transport and the fleet."""

from collections.abc import AsyncGenerator, Mapping, Sequence

from rolloutd.buffer.loop.fleet import Outbox
from rolloutd.buffer.loop.scheduler import Scheduler
from rolloutd.buffer.rules import lifecycle
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import GroupRecord
from rolloutd.buffer.store import codec
from rolloutd.config.fingerprint import flat
from rolloutd.core import payloads
from rolloutd.errors import InvalidRequest, Unavailable
from rolloutd.v1 import worker_pb2 as pb

_AHEAD_OF_A_TICK = 8 << 20  # The bytes that one stream may bring before a tick has stored them.
_PART_BYTES, _PART_GROUPS = 4 << 20, 256  # What a stream reads from Redis at a time.


class ServiceStream:
    """It holds a bounded number of bytes in each direction, or one group if that is larger."""

    def __init__(self, scheduler: Scheduler, service_id: str) -> None:
        self._scheduler = scheduler
        self._service_id = service_id
        self._outbox = Outbox()
        self._ahead = 0

    def receive(self, message: pb.WorkRequest) -> None:
        """Hands a message from the service to the next tick."""
        self._scheduler.receive(self._service_id, self._outbox, message)
        self._ahead += sum([r.size for report in message.reports for r in report.rollouts])

    async def keep_pace(self) -> None:
        """Await this before the next message, so that a service cannot outrun Redis."""
        if self._ahead > _AHEAD_OF_A_TICK:
            self._ahead = 0
            await self._scheduler.mailbox.apply(lambda: None)

    async def responses(self) -> AsyncGenerator[pb.WorkResponse]:
        """The messages to the service. It raises once the buffer has hung up."""
        while message := await self._outbox.get():
            async for part in self.with_groups(message):
                yield part
        raise Unavailable("the buffer ended this stream")

    async def with_groups(self, message: pb.WorkResponse) -> AsyncGenerator[pb.WorkResponse]:
        """Reads the assignments' groups from Redis. That is done here, so that no tick waits."""
        assignments = {assignment.lease.group_id: assignment for assignment in message.assignments}
        records = [group for a in assignments.values() if (group := self._leased(a))]
        message.ClearField("assignments")
        for group_id in assignments.keys() - {record.group_id for record in records}:
            message.assignments.add(lease=assignments[group_id].lease, void=True)
        for part in codec.in_parts(records, _PART_BYTES, _PART_GROUPS):
            pieces = await self._read(part, assignments, message)
            *ahead, last = payloads.in_messages(pieces)
            for some in ahead:
                yield pb.WorkResponse(pieces=some)
            message.pieces.extend(last)
            del pieces, ahead
            yield message
            message = pb.WorkResponse()
        if not records:
            yield message

    def close(self) -> None:
        self._scheduler.fleet.receive(self._service_id, self._outbox, None)

    async def _read(
        self,
        records: Sequence[GroupRecord],
        assignments: Mapping[int, pb.Assignment],
        message: pb.WorkResponse,
    ) -> list[bytes]:
        """Adds these groups' assignments to `message`, and gives their pieces."""
        pieces, step = [], self._scheduler.ledger.run.next_step
        stored = await self._scheduler.store.payloads.read(records)
        for record, own in zip(records, stored, strict=True):
            if self._leased(assignment := assignments[record.group_id]):
                pieces += codec.as_assigned(record, own, step, assignment)
            else:
                assignment.void = True
            message.assignments.append(assignment)
        return pieces

    def _leased(self, assignment: pb.Assignment) -> GroupRecord | None:
        return lifecycle.leased(self._scheduler.ledger, assignment.lease)


def check_hello(hello: pb.Hello, ledger: Ledger, node_settings: Mapping[str, str]) -> None:
    """Refuses a service of another run, or one whose config would give other tokens."""
    if hello.protocol != payloads.PROTOCOL:
        raise InvalidRequest("it is of another release of rolloutd. Run one release on both sides.")
    if hello.run != ledger.config.run:
        raise InvalidRequest(f"the buffer serves the run '{ledger.config.run}', not '{hello.run}'")
    ours, theirs = {**flat(ledger.fingerprints), **node_settings}, hello.fingerprint
    unlike = [
        f"{key} is {theirs[key]} here and {ours[key]} there"
        for key in ours
        if key in theirs and theirs[key] != ours[key]
    ]
    unlike += [
        f"it lacks the task {name}" for name in ledger.fingerprints if f"{name}/agent" not in theirs
    ]
    if unlike:
        raise InvalidRequest(
            f"its config differs from the buffer's: {'; '.join(unlike)}. Start both from the "
            "same files."
        )
