"""A service frees a group as it ends. A collection of a full node's jobs takes over a second."""

import gc
import weakref

import pytest

from rolloutd.inference.jobs.job import Job
from rolloutd.inference.rollouts.builder import RolloutBuilder
from tests.support.loop import until


@pytest.fixture
def no_collector():
    was_enabled = gc.isenabled()
    gc.disable()
    yield
    if was_enabled:
        gc.enable()


@pytest.mark.parametrize("kind", [Job, RolloutBuilder])
def test_a_delivered_group_needs_no_collector_to_be_freed(cluster, monkeypatch, no_collector, kind):
    made, make = [], kind.__init__

    def note(self, *arguments):
        make(self, *arguments)
        made.append(weakref.ref(self))

    monkeypatch.setattr(kind, "__init__", note)
    cluster.start()
    cluster.step(1, size=4)
    of_first_step = list(made)
    cluster.step(2, size=4)

    assert len(of_first_step) >= 4
    assert until(lambda: not any(reference() for reference in of_first_step))
