"""`judge: agent` gives the reward that the agent recorded."""

import pytest

import rolloutd
from tests.support.cluster import task

GAME = """
def environment(context):
    context.metadata.update(context.group.metadata["records"])
"""


def start(cluster, records, judge, **production):
    (cluster.folder / "game.py").write_text(GAME)
    agent = {"name": "multi_turn", "options": {"environment": "game:environment"}}
    rows = [{"prompt": "Go.", "records": one} for one in records]
    cluster.start(task(rows=rows, agent=agent, judge=judge, group_size=1), **production)


def test_it_reads_a_number_or_parts_and_has_a_reward_for_a_rollout_that_was_cut_off(cluster):
    records = [{"reward": True}, {"reward": {"reward": 0.5, "tests": 3}}]
    start(cluster, records, {"name": "agent", "options": {"unfinished_reward": -1}})

    cluster.simulator.script(["Done"])
    finished = [g.rollouts[0] for g in sorted(cluster.step(1).groups, key=lambda g: g.row)]
    cluster.simulator.script(["On and on. " * 20])
    cut = cluster.batch(2, size=1).groups[0].rollouts[0]

    assert [(r.reward, r.reward_parts) for r in finished] == [(1, {}), (0.5, {"tests": 3})]
    assert (cut.finish_reason, cut.reward) == ("length", -1)


@pytest.mark.parametrize(
    ("recorded", "words"),
    [({"score": 1}, "found no reward"), ({"reward": "high"}, "not a finite number")],
)
def test_a_missing_or_bad_reward_is_an_error_and_never_a_score(cluster, recorded, words):
    start(cluster, [recorded], "agent", max_rejected_streak=1)

    with pytest.raises(rolloutd.Error, match=words):
        cluster.batch(1, size=1)
