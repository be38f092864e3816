"""Reports as an inference service makes them."""

from copy import deepcopy

from rolloutd.buffer.loop.nodes import lease_of
from rolloutd.buffer.store import codec
from rolloutd.inference.jobs.reporter import Reporter
from rolloutd.inference.rollouts.builder import RolloutBuilder
from rolloutd.v1 import worker_pb2


def reporter_for(group):
    """Takes the record of a leased group."""
    codec.describe(group, 1, assignment := worker_pb2.Assignment(lease=lease_of(group)))
    return Reporter(assignment)


def report_of(reporter, rollouts, **fields):
    """The next report, with these whole rollouts. Also gives what to store, by key and name."""
    builders = [RolloutBuilder(deepcopy(rollout), prompt_ids=[]) for rollout in rollouts]
    for builder in builders:
        builder.report_in_full()
    named = reporter.add(builders)
    reporter.report.MergeFrom(worker_pb2.Report(**fields))
    named[reporter.lease.token] = reporter.report.SerializeToString()
    return deepcopy(reporter.report), {reporter.key: named}
