"""An inference service's stream, between the transport and the fleet."""

from collections.abc import AsyncGenerator, Mapping

from rolloutd.buffer.loop.nodes import Outbox
from rolloutd.buffer.loop.scheduler import Scheduler
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.config.fingerprint import flat
from rolloutd.core import payloads
from rolloutd.errors import InvalidRequest, Unavailable
from rolloutd.v1 import worker_pb2 as pb


class ServiceStream:
    def __init__(self, scheduler: Scheduler, service_id: str) -> None:
        self._scheduler = scheduler
        self._service_id = service_id
        self._outbox = Outbox()

    def receive(self, message: pb.WorkRequest) -> None:
        """Hands a message from the service to the next tick."""
        self._scheduler.receive(self._service_id, self._outbox, message)

    async def responses(self) -> AsyncGenerator[pb.WorkResponse]:
        """The messages to the service. It raises once the buffer has hung up."""
        while message := await self._outbox.get():
            yield message
        raise Unavailable("the buffer ended this stream")

    def close(self) -> None:
        self._scheduler.fleet.receive(self._service_id, self._outbox, None)


def check_hello(hello: pb.Hello, ledger: Ledger, node_settings: Mapping[str, str]) -> None:
    """Refuses a service of another run, or one whose config would give other tokens."""
    if hello.protocol != payloads.PROTOCOL:
        raise InvalidRequest("it is of another release of rolloutd. Run one release on both sides.")
    if hello.run != ledger.config.run:
        raise InvalidRequest(f"the buffer serves the run '{ledger.config.run}', not '{hello.run}'")
    if faults := unlike(hello.fingerprint, ledger.fingerprints, node_settings):
        raise InvalidRequest(
            f"its config differs from the buffer's: {faults}. Start both from the same files."
        )


def unlike(
    theirs: Mapping[str, str],
    fingerprints: Mapping[str, Mapping[str, str]],
    node_settings: Mapping[str, str],
) -> str:
    """How a service's fingerprint differs from the buffer's, or nothing."""
    faults = [
        f"{key} is {theirs[key]} here and {ours} there"
        for key, ours in {**flat(fingerprints), **node_settings}.items()
        if key in theirs and theirs[key] != ours
    ]
    faults += [
        f"it lacks the task {name}" for name in fingerprints if f"{name}/agent" not in theirs
    ]
    return "; ".join(faults)
