"""No group can end an inference service."""

import pytest

import rolloutd
from rolloutd.inference.rollouts.builder import RolloutBuilder
from tests.support.cluster import rows_of, task


def test_a_calls_prompts_are_forgotten_when_their_task_is_renamed(cluster):
    buffer = cluster.start(task("old"), strategy="continuous")
    cluster.simulator.faults(hold_all_at=0)
    with pytest.raises(rolloutd.Timeout):
        buffer.produce_batch(train_step=1, prompts=["One?"], timeout=0.5)
    cluster.simulator.until_held(2)
    cluster.services.pop().stop()
    cluster.simulator.faults()

    cluster.restart(task("new"), strategy="continuous")

    assert buffer.status().counts["aborted"] == 0
    (group,) = buffer.produce_batch(train_step=1, prompts=["One?"]).groups
    assert group.task_name == "new"


@pytest.mark.parametrize("method", ["__init__", "summary"])
def test_a_group_that_the_service_cannot_handle_fails_alone(cluster, monkeypatch, method):
    real, broken = getattr(RolloutBuilder, method), [True]

    def once_broken(*arguments):
        if broken and broken.pop():
            raise ValueError("damaged")
        return real(*arguments)

    monkeypatch.setattr(RolloutBuilder, method, once_broken)
    buffer = cluster.start()

    assert len(set(rows_of(cluster.batch(1)))) == 2
    (failed,) = buffer.query({"status": "failed"}).groups
    assert "cannot handle the group: ValueError: damaged" in failed.error
