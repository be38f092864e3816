"""The example that draws from the real reasoning-gym."""

import json
import os
import sys

import pytest

import rolloutd
from tests.clients.test_clients import ENVIRONMENTS
from tests.project.test_examples import start as start_example

pytestmark = [
    pytest.mark.clients,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning"),
]


def test_its_puzzles_are_judged_and_come_again_after_a_resume(cluster, monkeypatch):
    (packages,) = map(str, ENVIRONMENTS.glob("reasoning-gym/lib/*/site-packages"))
    monkeypatch.setattr(sys, "path", [*sys.path, packages])
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))  # For the judge's process.
    buffer = start_example(cluster, "reasoning_gym", ROLLOUTD_PRODUCTION__MAX_REJECTED_STREAK="4")
    held_out = buffer.evaluate().groups
    answer = json.loads(held_out[0].label)["answer"]
    buffer.save("start")

    def rejected_rows():
        """The simulator solves nothing, so the filter rejects each pilot."""
        with pytest.raises(rolloutd.Stalled, match="0 kept"):
            cluster.batch(1, size=1)
        found = buffer.query({"status": "filtered"}).groups
        groups = buffer.get_groups([one.group_id for one in found])
        return {group.row: (group.messages, group.label) for group in groups}

    before = rejected_rows()
    cluster.restart_buffer()
    buffer.resume("start", replace=True)

    assert rejected_rows() == before
    assert len({label for _, label in before.values()} - {g.label for g in held_out}) == 4
    cluster.simulator.script([f"<answer>{answer}</answer>"])
    buffer.start(fresh=True)
    for group in buffer.evaluate().groups:
        assert group.rollouts[0].reward == (json.loads(group.label)["answer"] == answer)
