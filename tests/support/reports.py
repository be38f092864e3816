"""Reports as an inference service makes them."""

from copy import deepcopy

from rolloutd.inference.rollouts.builder import RolloutBuilder
from rolloutd.v1 import worker_pb2


def report_of(lease, rollouts, **fields):
    """A report of these whole rollouts, and the pieces of each."""
    report, pieces = worker_pb2.Report(lease=lease, **fields), []
    for rollout in rollouts:
        builder = RolloutBuilder(deepcopy(rollout), prompt_ids=[])
        builder.report_in_full()
        pieces.append(builder.report(report))
    return report, pieces
