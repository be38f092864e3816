"""Task mixes and filters."""

import pytest

import rolloutd
from tests.support.cluster import rows_of, task
from tests.support.loop import until

EVERY_THIRD = {"name": "plugins:every_nth_row", "options": {"n": 3}}
strategies = pytest.mark.parametrize("strategy", ["sync", "async", "continuous"])


@pytest.mark.sweep
@strategies
def test_tasks_share_a_batch_by_weight_each_with_its_own_settings(cluster, strategy):
    short = task("short", weight=3, group_size=3, sampling={"max_tokens": 4})
    cluster.start(short, task("long", judge="plugins:constant"), strategy=strategy)

    for step in 1, 2, 3:
        batch = cluster.step(step, size=8)

        assert batch.stats.task_batch_sizes == {"short": 6, "long": 2}
        assert [len(group.rollouts) for group in batch.groups] == [3] * 6 + [2] * 2
        assert {len(r.response_ids) for group in batch.groups[:6] for r in group.rollouts} == {4}
        own = batch.stats.task_results
        assert (own["short"].group_gen_count, own["short"].raw_rewards_count) == (6, 0)
        assert sum(s.produced_tokens for s in own.values()) == batch.stats.produced_tokens


def test_a_task_with_under_one_group_a_batch_gets_its_share_over_time(cluster):
    cluster.start(task("big", weight=9), task("small"))

    stats = [cluster.step(step).stats for step in range(1, 11)]

    assert sum(s.task_batch_sizes["small"] for s in stats) == 2
    assert stats[0].task_results["small"].group_gen_p50_s is None


@strategies
def test_an_ended_task_passes_its_share_on_and_every_prompt_comes_once(cluster, strategy):
    once = {"epochs": 1}
    cluster.start(
        task("a", rows=3, dataset=once), task("b", rows=8, dataset=once), strategy=strategy
    )

    batches = [cluster.step(step, size=4) for step in (1, 2, 3)]

    assert [list(b.stats.task_batch_sizes.values()) for b in batches] == [[2, 2], [1, 3], [0, 3]]
    assert len({(group.task_name, group.row) for b in batches for group in b.groups}) == 11
    with pytest.raises(rolloutd.DatasetExhausted):
        cluster.batch(4, size=4)


def test_a_task_may_override_production_settings(cluster):
    lasting = task("lasting", group_size=1, production={"max_staleness": 3})
    cluster.start(task("strict", group_size=1), lasting)
    cluster.ready_groups(step=1, count=4)

    own = cluster.batch(1).stats.task_results

    assert (own["strict"].leftover_expired, own["lasting"].leftover_completed) == (1, 1)


@strategies
def test_filtered_groups_are_replaced_and_counted(cluster, strategy):
    cluster.start(task(judge="plugins:constant", filter=EVERY_THIRD), strategy=strategy)

    batch = cluster.step(1, size=4)

    assert [row % 3 for row in rows_of(batch)] == [0] * 4
    assert batch.stats.filtered_samples >= 4
    assert batch.stats.raw_rewards_count >= 8 + batch.stats.filtered_samples


def test_mixed_rewards_keeps_groups_whose_rewards_differ(cluster):
    cluster.start(task(judge="plugins:first_rollout_wins", filter="mixed_rewards"))

    batch = cluster.batch(1)

    assert (rows_of(batch), batch.stats.filtered_samples) == ([0, 1], 0)


def test_when_most_groups_are_filtered_the_fleet_is_filled_at_once(cluster):
    cluster.start(task(group_size=1, filter=EVERY_THIRD), strategy="async", over_sample_threshold=0)
    for step in range(1, 4):
        cluster.step(step, size=20)
    missing = 20 - cluster.client.status().counts["completed"]
    cluster.simulator.faults(hold_all_at=0)

    call = cluster.batch_later(4, size=20)

    until(lambda: len(cluster.simulator.state.engine.held) >= 2.5 * missing > 0)
    cluster.simulator.faults()
    assert len(call.result().groups) == 20


def test_a_filter_that_returns_nothing_is_an_error_and_not_a_rejection(cluster):
    cluster.start(task(filter="plugins:forgets_to_return"), max_rejected_streak=2)

    with pytest.raises(rolloutd.Stalled, match=r"0 filtered.*returned None, not True or False"):
        cluster.batch(1)
