"""What the services have said of the groups that they returned. None of this is stored."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import NamedTuple

from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.status import Status
from rolloutd.v1 import worker_pb2 as pb


class Parking(NamedTuple):
    service_id: str
    parked: pb.Parked


class Affinity:
    """Knows where a group's agents are still alive, and which service has given up on it.

    Both facts are only hints for the next lease. A service resumes a parked group only if its
    assignment names the pieces that it parked, so a wrong hint costs work and never a wrong token.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._parkings: dict[int, Parking] = {}
        self._parked_on: defaultdict[str, set[int]] = defaultdict(set)  # Group ids by service.
        self._setbacks: dict[int, tuple[str, pb.Setbacks]] = {}  # With the last service's id.

    def note_setbacks(self, service_id: str, report: pb.Report) -> None:
        """Takes the final report of a lease that still holds."""
        self._setbacks.pop(report.lease.group_id, None)
        if report.HasField("setbacks") and not report.error:
            self._setbacks[report.lease.group_id] = service_id, deepcopy(report.setbacks)

    def setbacks(self, group_id: int) -> pb.Setbacks:
        return self._setbacks[group_id][1] if group_id in self._setbacks else pb.Setbacks()

    def handed_back_by(self, group_id: int) -> str | None:
        return self._setbacks[group_id][0] if self.setbacks(group_id).handed_back else None

    def park(self, service_id: str, parked: pb.Parked) -> bool:
        """Gives False if the service should drop the group."""
        group_id = parked.lease.group_id
        group, holder = self._ledger.groups.get(group_id), self._parkings.get(group_id)
        if group is None or group.status is not Status.ABORTED:
            return False
        if holder and holder.service_id != service_id:
            return False
        self._parkings[group_id] = Parking(service_id, deepcopy(parked))
        self._parked_on[service_id].add(group_id)
        return True

    def pinned_to(self, group_id: int) -> str | None:
        parking = self._parkings.get(group_id)
        return parking.service_id if parking and parking.parked.pinned else None

    def review(self, group_ids: Iterable[int]) -> Iterator[Parking]:
        """Takes the groups that have changed, and gives the parkings that they have outlived."""
        for group_id in group_ids:
            group = self._ledger.groups.get(group_id)
            if group is None:
                self._setbacks.pop(group_id, None)
            if group_id in self._parkings and not (group and group.status is Status.ABORTED):
                parking = self._parkings.pop(group_id)
                self._parked_on[parking.service_id].remove(group_id)
                if not (group and group.lease and group.lease.service_id == parking.service_id):
                    yield parking

    def forget(self, service_id: str) -> None:
        for group_id in self._parked_on.pop(service_id, ()):
            del self._parkings[group_id]
