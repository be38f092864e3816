"""The jobs of one service: those under a lease, and those that are parked."""

from collections.abc import Callable

from rolloutd.inference.jobs.job import Job, Resources
from rolloutd.v1 import worker_pb2 as pb


class Jobs:
    """A parked job lives until the buffer drops it, or leases its group to this service again."""

    def __init__(self, on_change: Callable[[Job], None]) -> None:
        self.leased: dict[str, Job] = {}  # By lease token, until the buffer settles the lease.
        self._parked: dict[int, Job] = {}  # By group id.
        self._weights = pb.InForce()
        self._on_change = on_change

    @property
    def parked(self) -> list[pb.Parked]:
        """With those whose leases the buffer may have settled without this service hearing it."""
        jobs = (*self._parked.values(), *self.leased.values())
        return [job.parked for job in jobs if job.parked]

    def follow(self, weights: pb.InForce) -> None:
        self._weights = pb.InForce(version=weights.version, model_step=weights.model_step)
        for job in self.leased.values():
            job.follow(weights)

    def resume(self, assignment: pb.Assignment) -> bool:
        """Gives False if the group needs a new job. Any parked one is ended then."""
        parked = self._parked.pop(assignment.lease.group_id, None)
        if parked and parked.can_resume(assignment):
            self.leased[assignment.lease.token] = parked
            parked.resume(assignment, self._weights)
            return True
        if parked:
            parked.interrupt.set()
        return False

    def add(self, assignment: pb.Assignment, resources: Resources) -> Job:
        """The assignment's group must have its prompt and its rollouts."""
        job = Job(assignment, self._weights, resources, self._on_change)
        self.leased[assignment.lease.token] = job
        return job

    def recall(self, lease: pb.Lease) -> None:
        if job := self.leased.get(lease.token):
            job.recall()

    def settle(self, lease: pb.Lease) -> None:
        job = self.leased.pop(lease.token, None)
        if job and job.parked:
            self._parked[lease.group_id] = job
        elif job:
            job.interrupt.set()

    def abandon(self, lease: pb.Lease) -> None:
        """Ends the lease's job, if it has one, with no further report."""
        if job := self.leased.pop(lease.token, None):
            job.interrupt.set()

    def drop(self, lease: pb.Lease) -> None:
        """A job that still has its lease returns it once its agents have ended."""
        if (job := self._parked.get(lease.group_id)) and job.lease == lease:
            self._parked.pop(lease.group_id).interrupt.set()
        elif job := self.leased.get(lease.token):
            job.interrupt.set()

    def interrupt_all(self) -> None:
        for job in (*self._parked.values(), *self.leased.values()):
            job.interrupt.set()
        self._parked.clear()
