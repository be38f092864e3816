"""`rolloutd generate --passes`."""

import json
from collections import Counter

import pytest

from tests.cli.test_services import launch
from tests.support.cluster import task

__all__ = ["launch"]

REWARDS = """
def score(context):
    # In row N, every Nth rollout passes, and in row 0 none.
    row, place = context.group.row, (context.rollout.rollout_id - 1) % 7 + 1
    return float(row > 0 and place % row == 0)
"""


@pytest.mark.slow
def test_each_row_is_answered_until_enough_pass_or_the_limit(cluster, launch, tmp_path, capfd):
    (tmp_path / "rewards.py").write_text(REWARDS)
    cluster.configure(task(rows=5, group_size=2, judge="rewards:score"))
    cluster.write_config(inference={"urls": [cluster.add_simulator().url]})
    command = ("generate", "run.yaml", "--out", "out.jsonl", "--max-rollouts", "7", "--passes")

    process = launch(*command, "2")

    assert process.wait(60) == 0, process.log.read_text()
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert Counter(line["row"] for line in lines) == {0: 7, 1: 2, 2: 4, 3: 6, 4: 7}
    assert len(cluster.simulator.requests) == len(lines)
    assert "Rows with fewer than 2 passing answers: 2" in capfd.readouterr().out
    other = launch(*command, "3")
    assert (other.wait(60), "was begun with --passes 2" in other.log.read_text()) == (1, True)
