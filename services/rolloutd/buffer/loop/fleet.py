"""The inference services, as the buffer sees them. None of this is stored."""

import heapq
import logging
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from itertools import chain, islice

from rolloutd.buffer.loop.affinity import Affinity
from rolloutd.buffer.loop.nodes import Outbox, Service, lease_of, pacing, typical_pace
from rolloutd.buffer.rules import lifecycle, reports
from rolloutd.buffer.state.ledger import Commit, Ledger
from rolloutd.buffer.state.records import GroupRecord
from rolloutd.buffer.state.status import Status
from rolloutd.buffer.store import codec
from rolloutd.core import limits
from rolloutd.v1 import worker_pb2 as pb

log = logging.getLogger(__name__)

_PACE_EVERY_S, _PACE_S_A_SERVICE = 0.5, 0.04  # A large fleet's median moves slowly.
_NEW_PROMPTS, _SHORT_BYTES = 512, 32_000
_UNFINISHED = Status.INIT, Status.RUNNING


class Fleet:
    """The connected services, their workers, and the messages that wait to be sent to them.

    - A stream only adds to the inbox, through `receive`. Everything else happens inside a tick.
    - Every service that holds a lease in the ledger is in `services`, connected or not, until its
      silence has lasted `lease_s` and its groups are taken back.
    - Only a service's newest stream counts, and a report under a void lease changes no record.
    - A tick calls `listen`, and then `absorb`. In between, it asks Redis about what `listen` gave.
    - Messages collect in `Service.pending`, and `flush` sends them after the tick's commit.
    """

    def __init__(self, ledger: Ledger, now: float) -> None:
        self._ledger = ledger
        self._inbox: list[tuple[str, Outbox, pb.WorkRequest | None]] = []
        self._affinity = Affinity(ledger)
        self.has_changed = True  # In this tick: a worker came or went, or its state or weights did.
        self._workers: list[pb.WorkerClaim] | None = None
        self._new_prompts: dict[str, bytes] = {}  # By a group's key, the oldest first.
        self._lapsed: list[Service] = []
        self._lost: list[GroupRecord] = []  # Those that a live service lacks, or fails to return.
        self._typical_pace, self._paced_at = pb.Pace(), now
        self._rooms: dict[str, list[tuple[float, int, Service]]] = {}  # By task. See `roomiest`.
        # Services that hold leases from before a restart get the usual time to come back.
        holders = {group.lease.service_id for group in ledger.running() if group.lease}
        self.services = {service_id: Service(service_id, now) for service_id in holders}

    @property
    def workers(self) -> list[pb.WorkerClaim]:
        if self._workers is None:
            self._workers = list(chain.from_iterable(s.workers for s in self.services.values()))
        return self._workers

    @property
    def outages(self) -> dict[str, str]:
        """By task: which of its judges or teachers is down, for some service."""
        services = self.services.values()
        return {name: fault for service in services for name, fault in service.outages.items()}

    @property
    def recalled_tasks(self) -> set[str]:
        return {name for s in self.services.values() for name in s.recalled.values() if name}

    @property
    def is_in_bounded_work(self) -> bool:
        """Some rollout is in a tool or a judge, each of which has a time limit of its own."""
        services = self.services.values()
        return any(
            (s.rollouts.in_tools or s.rollouts.in_judges) and not s.outages for s in services
        )

    @property
    def is_recalling(self) -> bool:
        return any(service.recalled for service in self.services.values())

    def receive(self, service_id: str, outbox: Outbox, message: pb.WorkRequest | None) -> None:
        """Takes a stream's next message, or None when the stream has ended."""
        self._inbox.append((service_id, outbox, message))

    def listen(self, now: float) -> tuple[list[pb.Report], list[GroupRecord]]:
        """Takes the inbox's claims. Gives its reports, and the groups that will be taken back."""
        inbox, self._inbox = self._inbox, []
        self._rooms.clear()
        self.has_changed, self._workers, self._lost = False, None, []
        heard: list[pb.Report] = []
        for service_id, outbox, message in inbox:
            if message is not None and message.HasField("hello"):
                self._greet(message.hello, outbox, now)
            service = self.services.get(service_id)
            if service is None or service.outbox is not outbox:
                continue  # The stream was replaced. The service repeats its reports on the new one.
            if message is None:
                service.hang_up()
                self.has_changed = True
                continue
            service.last_seen, service.rollouts = now, message.rollouts
            self.has_changed |= service.take_claims(message)
            service.outages = dict(message.outages)
            if message.offer_replies:
                service.offer_reply = message.offer_replies[-1]
            for report in message.reports:
                if lifecycle.leased(self._ledger, report.lease):
                    heard.append(report)
                else:
                    self._settle(service, report)
        if now - self._paced_at >= max(_PACE_EVERY_S, _PACE_S_A_SERVICE * len(self.services)):
            self._typical_pace, self._paced_at = typical_pace(self.workers), now
        services = self.services.values()
        self._lapsed = [one for one in services if self._has_lapsed(one, now - one.last_seen)]
        self._lost += [g for one in services if one.recalled for g in self._overdue_of(one, now)]
        lost = [group for one in self._lapsed for group in self._ledger.leased_to(one.service_id)]
        return heard, lost + self._lost

    def absorb(
        self, heard: Iterable[pb.Report], now: float, stored: Mapping[str, Container[str]]
    ) -> bool:
        """Applies reports, and takes back what is lost. Returns whether any work advanced.

        `stored` has, by a group's key, the names of its pieces in Redis.
        """
        advanced = [self._apply_report(report, now, stored) for report in heard]
        for group in self._lost:
            if (held := lifecycle.leased(self._ledger, lease_of(group))) is not None:
                self.void_lease(held)
                lifecycle.release(self._ledger, held, now)
        for service in self._lapsed:
            self._forget(service, now)
        return any(advanced)

    def hold_vote(self, vote: Callable[[list[pb.WorkerClaim]], list[pb.WorkerClaim]]) -> None:
        """`vote` gives each claim back as the rest of the buffer should see it."""
        services = self.services.values()
        judged = iter(vote([claim for service in services for claim in service.claims]))
        for service in services:
            service.workers = list(islice(judged, len(service.claims)))
        self._workers = None

    def roomiest(self, task_name: str = "") -> Service | None:
        """The least loaded service that has room for a group under the run's weights.

        From a tick's first call on, loads only grow. So one heap serves the whole tick, and only
        its top needs to be up to date.
        """
        if (heap := self._rooms.get(task_name)) is None:
            heap = self._rooms[task_name] = sorted(
                (usage, place, service)
                for place, service in enumerate(self.services.values())
                if (usage := self._usage(service, task_name)) is not None
            )
        while heap:
            before, place, service = heap[0]
            if (usage := self._usage(service, task_name)) == before:
                return service
            if usage is None:
                heapq.heappop(heap)
            else:
                heapq.heapreplace(heap, (usage, place, service))
        return None

    def service_for(self, group: GroupRecord, roomiest: Service) -> Service:
        """Avoids a service that handed the group back, and prefers one that has pinned it."""
        if failed_on := self._affinity.handed_back_by(group.group_id):
            others = (service for service in self._serving() if service.service_id != failed_on)
            return next(others, roomiest) if roomiest.service_id == failed_on else roomiest
        return self._home_of(group) or roomiest

    def note_drawn(self, changes: Commit) -> None:
        """A short prompt goes with its first lease, which spares the service a call to read it."""
        kept = self._new_prompts
        for old, new in changes.groups.values() if changes.pieces else ():
            if new and not old and new.status in _UNFINISHED and new.prompt_size < _SHORT_BYTES:
                kept[new.key] = changes.pieces.get(new.key, {}).get(new.prompt, b"")
        for key in list(islice(kept, max(0, len(kept) - _NEW_PROMPTS))):
            del kept[key]

    def assign(self, service: Service, group: GroupRecord) -> None:
        ledger, setbacks = self._ledger, self._affinity.setbacks(group.group_id)
        goes_on = ledger.settings(group.task_name).enable_partial_rollout
        has_others = any(other is not service for other in self._serving())
        assignment = service.pending.assignments.add(
            lease=lease_of(group),
            open_rollouts=group.lease.open_rollouts if group.lease else 0,
            skip_filter=group.policy.of_call,
            fixed_weights=group.policy.of_call or not goes_on,
            setbacks=setbacks,
            may_hand_back=has_others and not setbacks.handed_back,
        )
        prompt = self._new_prompts.pop(group.key, b"")
        codec.describe(group, ledger.run.next_step, assignment, prompt)

    def drop_outlived(self, changed_group_ids: Iterable[int]) -> None:
        """Tells the services to stop the parked agents whose groups have moved on."""
        for service_id, parked in self._affinity.review(changed_group_ids):
            self.services[service_id].pending.dropped.append(parked.lease)

    def recall(self, group: GroupRecord) -> None:
        if group.lease is not None:
            service = self.services[group.lease.service_id]
            if group.lease.token not in service.recalled:
                is_trained = group.policy.trained
                service.recalled[group.lease.token] = group.task_name if is_trained else None
                # Nobody may ask for an evaluation again, so its agents are not kept.
                orders = service.pending.recalled if is_trained else service.pending.dropped
                orders.append(lease_of(group))

    def void_lease(self, group: GroupRecord) -> None:
        if group.lease is not None:
            self._tell_lease_ended(self.services[group.lease.service_id], lease_of(group))

    def flush(self, order: pb.WeightsOrder, in_force: pb.InForce) -> None:
        standing = {
            "weights": pb.WorkResponse(weights=order),
            "in_force": pb.WorkResponse(in_force=in_force),
            "pace": pb.WorkResponse(typical_pace=self._typical_pace),
            "pacing": pb.WorkResponse(pacing=pacing(len(self.services) or 1)),
        }
        fields = {name: own.SerializeToString(deterministic=True) for name, own in standing.items()}
        for service in self.services.values():
            if service.told != fields:
                for name in [name for name in fields if service.told.get(name) != fields[name]]:
                    service.pending.MergeFromString(fields[name])
                service.told = fields
            if service.pending.ByteSize():
                message, service.pending = service.pending, pb.WorkResponse()
                if service.outbox:
                    service.outbox.put_nowait(message)

    def close(self) -> None:
        for service in self.services.values():
            service.hang_up()
        for _, outbox, _ in self._inbox:
            outbox.put_nowait(None)

    def _usage(self, service: Service, task_name: str) -> float | None:
        """The share of its capacity that is taken, or None if it has no room for the task."""
        capacity = service.capacity(self._ledger.run.weights.version)
        load = self._ledger.load[service.service_id] - service.rollouts.ended
        has_room = capacity and load < capacity and not self._is_at_cap(service, task_name)
        return load / capacity if has_room else None

    def _is_at_cap(self, service: Service, task_name: str) -> bool:
        """Whether the service holds all the programs that it takes, and the task has them too."""
        counts, load = service.rollouts, self._ledger.task_load
        if task_name not in counts.capped_tasks:
            return False
        held = sum(load[service.service_id, name] for name in counts.capped_tasks)
        return held - counts.capped_ended >= counts.cap

    def _serving(self) -> Iterator[Service]:
        version = self._ledger.run.weights.version
        return (service for service in self.services.values() if service.capacity(version))

    def _home_of(self, group: GroupRecord) -> Service | None:
        """The service that has pinned the group, if a worker there serves or soon will."""
        home = self.services.get(self._affinity.pinned_to(group.group_id) or "")
        states = {worker.status.state for worker in home.workers} if home else set()
        return home if states & {"ready", "loading"} else None

    def _apply_report(
        self, report: pb.Report, now: float, stored: Mapping[str, Container[str]]
    ) -> bool:
        group = lifecycle.leased(self._ledger, report.lease)
        if not (group and group.lease):
            return False  # Its final report has come twice.
        service = self.services[group.lease.service_id]
        try:
            advanced = reports.apply_report(self._ledger, report, now, stored.get(group.key))
        except reports.Unstored:
            log.warning("Redis has lost tokens of group %d, which is still running", group.group_id)
            service.pending.unstored.append(report.lease)
            return False
        if lifecycle.leased(self._ledger, report.lease) is None:
            self._affinity.note_setbacks(service.service_id, report)
            self._settle(service, report)
        return advanced

    def _settle(self, service: Service, report: pb.Report) -> None:
        self._tell_lease_ended(service, report.lease)
        if report.HasField("parked"):
            self._park(service, report.parked)

    def _park(self, service: Service, parked: pb.Parked) -> None:
        if not self._affinity.park(service.service_id, parked):
            service.pending.dropped.append(parked.lease)

    def _greet(self, hello: pb.Hello, outbox: Outbox, now: float) -> None:
        if earlier := self.services.get(hello.service_id):
            earlier.hang_up()
            self.has_changed = True
        log.info("inference service %s connected", hello.service_id)
        service = self.services[hello.service_id] = Service(hello.service_id, now, outbox)
        held = {lease.token for lease in hello.leases}
        leased = self._ledger.leased_to(service.service_id)
        self._lost += [group for group in leased if lease_of(group).token not in held]
        for lease in hello.leases:
            if lifecycle.leased(self._ledger, lease) is None:
                self._tell_lease_ended(service, lease)
        self._affinity.forget(service.service_id)
        for parked in hello.parked:
            if lifecycle.leased(self._ledger, parked.lease) is None:
                self._park(service, parked)

    def _has_lapsed(self, service: Service, silent_s: float) -> bool:
        """A service keeps all its groups for the longest `lease_s` among them."""
        ledger = self._ledger
        if silent_s <= ledger.config.shortest_lease_s:
            return False
        held = (ledger.settings(g.task_name).lease_s for g in ledger.leased_to(service.service_id))
        return silent_s > max(held, default=ledger.config.production.lease_s)

    def _forget(self, service: Service, now: float) -> None:
        groups = self._ledger.leased_to(service.service_id)
        if groups or service.outbox:
            log.warning(
                "inference service %s went silent; taking back its %d groups",
                *(service.service_id, len(groups)),
            )
        for group in groups:
            lifecycle.release(self._ledger, group, now)
        service.hang_up()
        self._affinity.forget(service.service_id)
        del self.services[service.service_id]
        self.has_changed, self._workers = True, None

    def _overdue_of(self, service: Service, now: float) -> list[GroupRecord]:
        """A service may keep reporting while one of its groups is stuck."""
        allowed_s = self._ledger.config.inference.abort_timeout_s
        allowed_s += limits.CLEAN_UP_S + limits.UNWIND_S + limits.REPORT_S
        service.due = {token: service.due.get(token, now + allowed_s) for token in service.recalled}
        overdue = {token for token, due in service.due.items() if due < now}
        held = self._ledger.leased_to(service.service_id) if overdue else []
        late = [group for group in held if lease_of(group).token in overdue]
        for group in late:
            log.warning(
                "inference service %s did not return group %d within %g s; taking it back",
                *(service.service_id, group.group_id, allowed_s),
            )
        return late

    def _tell_lease_ended(self, service: Service, lease: pb.Lease) -> None:
        service.recalled.pop(lease.token, None)
        service.pending.settled.append(lease)
