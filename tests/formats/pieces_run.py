"""A third stored run: its service died while the rollouts were stored in pieces."""

from dataclasses import asdict

from tests.formats.run import plain
from tests.support.cluster import task

TOKENS = 600


def configure(cluster):
    cluster.run = "stored"
    cluster.configure(
        task(rows=2, sampling={"max_tokens": TOKENS, "min_tokens": TOKENS}), lease_s=1
    )


def contents(cluster):
    return plain([asdict(rollout) for rollout in cluster.client.get_groups([1])[0].rollouts])
