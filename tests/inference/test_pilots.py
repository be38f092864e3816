"""`pilot_size`: the rest of a group follows only if the filter keeps its first rollouts."""

import pytest

from tests.support.cluster import rows_of, task
from tests.support.loop import until

pytestmark = pytest.mark.filterwarnings("ignore:.*replace one that failed")

REWARDS = """
def by_row(context):
    if context.rollout.rollout_id == 7 and not context.rollout.replaced:
        raise RuntimeError("the first try at a pilot of row 1 fails")
    return 1 - context.group.row % 2 * (context.rollout.rollout_id % 2)

def by_group(context):
    size = len(context.group.rollouts)
    return [size - context.group.row % 2 * (r.rollout_id % 2) for r in context.group.rollouts]
"""


def piloted(cluster, judge="rewards:by_row"):
    """Even rows are always solved, and in odd rows every second rollout is."""
    (cluster.folder / "rewards.py").write_text(REWARDS)
    return task(group_size=6, pilot_size=2, judge=judge, filter="mixed_rewards")


@pytest.mark.parametrize("scope", ["rollout", "group"])
def test_only_a_kept_pilot_is_followed_by_the_rest(cluster, scope):
    name = "rewards:by_row" if scope == "rollout" else "rewards:by_group"
    buffer = cluster.start(piloted(cluster, {"name": name, "scope": scope}))

    cluster.check_tokens(batch := cluster.batch(1))

    assert [(g.row, len(g.rollouts)) for g in batch.groups] == [(1, 6), (3, 6)]
    assert (batch.stats.produced_samples, batch.stats.filtered_samples) == (16, 4)
    assert len(cluster.simulator.requests) == 16 + (scope == "rollout")
    first = batch.groups[0].rollouts
    if scope == "group":  # The pilot was judged again, beside the rest.
        assert [r.reward for r in first] == [5, 6] * 3
    else:
        assert [r.replaced for r in first] == [["judge"]] + [[]] * 5

    rejected = buffer.get_groups([1, 3])
    assert [(g.status, len(g.rollouts)) for g in rejected] == [("filtered", 2)] * 2
    assert buffer.prompts().prompts[0].rollouts == 2
    cluster.update(1)
    own = buffer.produce_batch(train_step=2, prompts=["Hm?"])
    assert len(own.groups[0].rollouts) == 6, "a trainer's own prompts meet no filter"


@pytest.mark.slow
@pytest.mark.parametrize("held", [2, 4], ids=["in the pilot", "after the pilot"])
def test_a_pilot_lives_through_a_checkpoint_and_a_move(cluster, held):
    cluster.configure(piloted(cluster), enable_partial_rollout=True)
    cluster.settings["history"] = {}
    cluster.start_buffer()
    cluster.start_inference(first := cluster.add_simulator())
    buffer = cluster.client
    passing = 2 if held == 2 else 5  # Row 0's pilot, and then row 1's with its replaced try.
    first.faults(hold_next_at=[1000] * passing, hold_all_at=3)
    cluster.threads.submit(cluster.batch, 1, 1)
    until(lambda: len(first.state.engine.held) == held)
    assert buffer.search(where={"row": 0}).total == 2
    buffer.pause_produce()
    buffer.save("half")
    cluster.services.pop().stop()

    buffer.resume("half", replace=True)
    cluster.start_inference(second := cluster.add_simulator())
    cluster.check_tokens(batch := cluster.batch(1, size=1))

    assert (rows_of(batch), len(batch.groups[0].rollouts)) == ([1], 6)
    prompt = len(batch.groups[0].prompt_ids)
    begun = sorted(len(request["input_ids"]) - prompt for request in second.requests)
    assert begun == ([0] * 5 + [3] * 2 if held == 2 else [3] * 4)
