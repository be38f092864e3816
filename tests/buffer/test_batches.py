"""ProduceBatch under `sync`: what a batch holds, and how it is named by its step."""

import numpy as np
import pytest

import rolloutd
from rolloutd.simulator.settings import Faults
from tests.support.cluster import rollouts_of, rows_of, task
from tests.support.loop import until
from tests.support.models import EOS


def test_a_batch_holds_judged_groups_with_their_prompts(cluster):
    rows = [
        {"question": f"Q{n}", "answer": f"#### {n}", "level": n, "data_source": "s"}
        for n in range(9)
    ]
    cluster.start(task(rows=rows, group_size=3, judge="plugins:length"))

    batch = cluster.batch(1, size=4)

    cluster.check_tokens(batch)
    assert (batch.train_step, batch.model_step, batch.replayed, batch.short) == (1, 0, False, False)
    assert rows_of(batch) == [0, 1, 2, 3]
    group = batch.groups[2]
    assert group.messages == [{"role": "user", "content": "Q2"}]
    assert cluster.model.decode(group.prompt_ids) == "user: Q2\nassistant:"
    assert (group.task_name, group.label, group.data_source) == ("sums", "2", "s")
    assert (group.metadata, group.status, group.staleness) == ({"level": 2}, "completed", 0)
    for rollout in group.rollouts:
        assert rollout.reward == len(rollout.response_ids)
        assert rollout.reward_parts == {"row": 2}
        assert (rollout.finish_reason, rollout.response_ids[-1]) == ("stop", EOS)
        assert rollout.response == cluster.model.decode(rollout.response_ids[:-1])
        assert rollout.response_mask.all()
    assert len({rollout.rollout_id for rollout in rollouts_of(batch)}) == 12
    assert len({rollout.session_id for rollout in rollouts_of(batch)}) == 12


def test_statistics_describe_the_batch(cluster, caplog):
    caplog.set_level("INFO", "rolloutd")
    cluster.start(task(judge="plugins:length"))
    cluster.step(1, size=3)

    batch = cluster.batch(2, size=4)

    stats, tokens = batch.stats, sum(len(r.response_ids) for r in rollouts_of(batch))
    assert (stats.group_gen_count, stats.produced_samples, stats.produced_tokens) == (4, 8, tokens)
    assert (stats.raw_rewards_sum, stats.raw_rewards_count) == (tokens, 8)
    assert 0 < stats.group_gen_p50_s <= stats.group_gen_p99_s <= stats.produce_time_s + 1e-3
    assert stats.group_gen_pause_time_s is None
    assert (stats.leftover_init, stats.leftover_running, stats.leftover_completed) == (0, 0, 0)
    assert (stats.staleness_mean, stats.staleness_max, stats.discarded_tokens) == (0, 0, 0)
    assert stats.task_batch_sizes == {"sums": 4}
    assert stats.task_results["sums"].produced_tokens == tokens
    assert f"produced_tokens={tokens}" in next(
        m for m in caplog.messages if m.startswith("batch 2")
    )


def test_sync_starts_only_what_is_missing_and_leaves_the_engines_idle(cluster):
    cluster.start()
    cluster.batch(1, size=5)

    assert len(cluster.simulator.requests) == 10
    assert not cluster.simulator.state.engine.busy


def test_an_unjudged_rollout_has_no_reward(cluster):
    cluster.start()
    batch = cluster.batch(1)

    assert {rollout.reward for rollout in rollouts_of(batch)} == {None}
    assert batch.stats.raw_rewards_count == 0


def test_asking_again_replays_the_batch_even_after_a_restart(cluster):
    cluster.start()
    first = cluster.step(1)
    cluster.restart_buffer()

    again = cluster.batch(1)

    assert again.replayed
    assert again.stats == first.stats
    for one, other in zip(rollouts_of(first), rollouts_of(again), strict=True):
        assert one.rollout_id == other.rollout_id
        assert np.array_equal(one.response_ids, other.response_ids)
    assert rows_of(cluster.batch(2)) == [2, 3]


def test_a_new_client_is_warned_when_its_first_batch_is_a_replay(cluster):
    cluster.start()
    cluster.batch(1)

    with rolloutd.Client(cluster.address) as other, pytest.warns(UserWarning, match="replay"):
        other.produce_batch(batch_size=2, train_step=1)


def test_concurrent_callers_share_one_production(cluster):
    cluster.start()
    cluster.simulator.faults(hold_all_at=1)
    calls = [cluster.batch_later(1) for _ in range(4)]
    cluster.simulator.until_held(4)
    cluster.simulator.faults()

    assert [rows_of(call.result()) for call in calls] == [[0, 1]] * 4
    assert len(cluster.simulator.requests) == 4


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("step", "size", "error", "words"),
    [
        (5, 2, rolloutd.Conflict, "would skip a step: the next one is 4.*start"),
        (1, 2, rolloutd.Conflict, "no longer kept.*start"),
        (3, 5, rolloutd.Conflict, "batch_size 2, not 5.*start"),
        (4, 0, rolloutd.InvalidRequest, "batch_size must be at least 1, not 0"),
        (0, 2, rolloutd.InvalidRequest, "train_step must be at least 1"),
    ],
)
def test_a_wrong_step_or_size_is_refused_and_loses_nothing(cluster, step, size, error, words):
    cluster.start(retain_batches=2, max_staleness=None)
    for earlier in 1, 2, 3:
        cluster.batch(earlier)

    with pytest.raises(error, match=words):
        cluster.batch(step, size)

    assert rows_of(cluster.batch(4)) == [6, 7]


def test_groups_that_are_ready_are_all_delivered_and_none_is_generated_again(cluster):
    cluster.start(max_staleness=None)
    cluster.simulator.faults(hold_all_at=1)
    with pytest.raises(rolloutd.Timeout, match="waiting for 20 more groups"):
        cluster.batch(1, size=20, timeout=3)
    cluster.simulator.faults()
    cluster.until_counts(completed=20)

    batches = [cluster.batch(step, size=4) for step in range(1, 6)]

    assert [row for batch in batches for row in rows_of(batch)] == list(range(20))
    assert [batch.stats.leftover_completed for batch in batches] == [16, 12, 8, 4, 0]
    assert len(cluster.simulator.requests) == 40


def test_each_epoch_is_a_new_shuffle_and_the_last_batch_is_short(cluster):
    cluster.start(task(rows=7, dataset={"shuffle": True, "epochs": 2}), max_staleness=None)

    batches = [cluster.batch(step, size=4) for step in range(1, 5)]

    drawn = [(group.epoch, group.row) for batch in batches for group in batch.groups]
    assert sorted(drawn) == [(epoch, row) for epoch in (0, 1) for row in range(7)]
    assert [row for _, row in drawn[:7]] not in (list(range(7)), [row for _, row in drawn[7:]])
    assert [(len(batch.groups), batch.short) for batch in batches[2:]] == [(4, False), (2, True)]
    with pytest.raises(rolloutd.DatasetExhausted):
        cluster.batch(5, size=4)


def test_lifting_the_simulators_hold_frees_requests_that_had_not_reached_it(cluster):
    cluster.start(simulator={"speedup": 1})
    simulator, engine = cluster.simulator, cluster.simulator.state.engine
    simulator.faults(hold_all_at=5)
    add = engine.add

    def add_and_lift(sequence):
        add(sequence)
        engine.advance()
        simulator.state.set_faults(Faults())

    engine.add = add_and_lift

    cluster.check_tokens(cluster.batch(1, timeout=10))


def test_rollouts_spread_over_services_and_workers(cluster):
    cluster.start(workers=2)
    cluster.start_inference(cluster.add_simulator(), cluster.add_simulator())
    cluster.until_ready(4)
    for simulator in cluster.simulators:
        simulator.faults(hold_all_at=1)

    call = cluster.batch_later(1, size=80)
    until(lambda: sum(len(s.requests) for s in cluster.simulators) == 160)

    assert all(32 <= len(simulator.requests) <= 48 for simulator in cluster.simulators)
    for simulator in cluster.simulators:
        simulator.faults()
    cluster.check_tokens(call.result())


@pytest.mark.parametrize(("median_tokens", "added"), [(20, [0, 2]), (900, [1, 1])])
def test_a_group_shares_a_worker_unless_responses_dwarf_the_prompt(cluster, median_tokens, added):
    simulator = {"median_tokens": median_tokens, "speedup": 300}
    cluster.start(task(sampling={"max_tokens": 900}), workers=2, simulator=simulator)
    cluster.step(1, size=1)
    before = [len(simulator.requests) for simulator in cluster.simulators]
    cluster.until_ready(2)

    cluster.step(2, size=1)

    after = [len(simulator.requests) for simulator in cluster.simulators]
    assert sorted(before) == [0, 2]  # No response had been seen yet.
    assert sorted(b - a for a, b in zip(before, after, strict=True)) == added


def test_a_start_far_back_gives_each_step_the_prompts_that_it_had(cluster):
    cluster.start(max_staleness=None, retain_batches=2)
    before = [rows_of(cluster.batch(step)) for step in range(1, 9)]

    cluster.client.start()

    assert [rows_of(cluster.batch(step)) for step in range(1, 9)] == before
