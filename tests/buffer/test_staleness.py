"""Over-sampling, staleness, expiry, tail batches and admission."""

import re

import pytest
import redis

from tests.support.cluster import outside_group, rollouts_of, rows_of, task
from tests.support.loop import until

ONE = task(group_size=1)


def finish_only(cluster, step, size, held, rows):
    """Takes a batch in which, of `held` requests, only those for `rows` get past one token."""
    cluster.simulator.faults(hold_all_at=1)
    call = cluster.batch_later(step, size)
    cluster.simulator.until_held(held)
    cluster.simulator.release(*rows)
    batch = call.result()
    cluster.check_tokens(batch)
    cluster.update(step)
    return batch


def test_async_over_samples_and_stores_what_it_interrupts(cluster):
    cluster.start(ONE, strategy="async", over_sample_threshold=0.2)

    first = finish_only(cluster, 1, 15, held=18, rows=range(3, 18))

    assert rows_of(first) == list(range(3, 18))
    assert (first.stats.leftover_aborted, first.stats.leftover_running) == (3, 0)
    assert first.stats.group_gen_pause_time_s > 0
    assert not cluster.simulator.state.engine.busy
    second = finish_only(cluster, 2, 15, held=18, rows=[0, 1, 2, *range(18, 30)])
    assert [group.staleness for group in second.groups] == [1] * 3 + [0] * 12
    assert (second.stats.staleness_max, second.stats.staleness_mean) == (1, 0.2)


@pytest.mark.sweep
@pytest.mark.parametrize("interval", [1, 2])
@pytest.mark.parametrize("bound", [0, 1, 2])
def test_a_group_at_the_bound_is_delivered_and_one_a_step_older_is_not(cluster, bound, interval):
    limit = (bound + 1) * interval
    cluster.start(ONE, max_staleness=bound, sync_weights_interval=interval)
    for step in 1, 2, 3, 4:
        cluster.step(step, size=1)
    cluster.ready_groups(step=5, count=limit + 1)

    batches = [cluster.step(step, size=1) for step in range(5, 5 + limit + 1)]

    assert [batch.groups[0].staleness for batch in batches] == [*range(limit), 0]
    assert batches[-2].stats.leftover_expired == 1
    assert batches[-2].stats.discarded_tokens > 0
    assert (rows_of(batches[-1]), batches[-1].groups[0].attempts) == ([4 + limit], 1)


def test_a_finished_rollout_with_no_trainable_token_expires(cluster):
    cluster.start(ONE, max_staleness=5, max_token_staleness=0)
    cluster.ready_groups(step=1, count=2)

    assert cluster.step(1, size=1).stats.leftover_expired == 1
    assert rollouts_of(cluster.step(2, size=1))[0].response_mask.all()


def test_expiry_resets_only_the_stale_rollouts_of_a_group(cluster):
    cluster.start(strategy="async", on_stale="expire", over_sample_threshold=1, max_staleness=1)
    simulator = cluster.simulator
    simulator.faults(hold_all_at=0)
    call = cluster.batch_later(1, size=1)
    simulator.until_held(4)
    simulator.release(
        0, limit=1
    )  # One rollout of row 0 finishes at step 0. The other has no token.
    simulator.release(1)
    call.result()
    cluster.update(1)

    second = finish_only(cluster, 2, 1, held=3, rows=[2])

    assert second.stats.leftover_expired == 1
    (expired,) = [group for group in cluster.stored().values() if group["status"] == "expired"]
    assert sorted(r.get("tokens", 0) for r in expired["rollouts"]) == [0, 1]


def test_a_trigger_of_minus_one_drops_expired_groups(cluster):
    cluster.start(ONE, tail_batch_trigger_size=-1)
    cluster.ready_groups(step=1, count=3)

    assert cluster.step(1, size=1).stats.leftover_expired == 0

    assert cluster.client.status().counts["dropped"] == 2
    assert rows_of(cluster.step(2, size=1)) == [3]


def test_enough_expired_groups_make_a_tail_batch_with_no_over_sampling(cluster):
    cluster.start(
        ONE, strategy="async", over_sample_threshold=0.5, max_staleness=0, tail_batch_trigger_size=2
    )

    assert finish_only(cluster, 1, 2, held=3, rows=[1, 2]).stats.leftover_expired == 1
    assert finish_only(cluster, 2, 2, held=3, rows=[4, 5]).stats.leftover_expired == 2
    cluster.simulator.faults()
    cluster.simulator.state.journal.clear()
    tail = cluster.step(3)

    assert (rows_of(tail), len(cluster.simulator.requests)) == ([0, 3], 2)
    assert rows_of(finish_only(cluster, 4, 2, held=3, rows=[6, 7])) == [6, 7]


def test_a_task_whose_dataset_has_ended_ignores_the_tail_trigger(cluster):
    ending = task(group_size=1, rows=3, dataset={"epochs": 1})
    cluster.start(ending, tail_batch_trigger_size=10)
    cluster.ready_groups(step=1, count=3)
    cluster.step(1, size=1)

    assert rows_of(cluster.step(2)) == [1, 2]


def test_a_group_at_max_attempts_is_waited_for(cluster):
    cluster.start(ONE, strategy="async", over_sample_threshold=1, max_staleness=0, max_attempts=2)
    for step in 1, 2:
        finish_only(cluster, step, 1, held=2, rows=[step])

    call = cluster.batch_later(3, size=1)
    cluster.simulator.until_held(2)
    cluster.simulator.release(3)
    cluster.until_counts(completed=1, running=1)
    assert cluster.client.status().waiting_for.startswith("1 more groups")
    cluster.simulator.release(0)

    (group,) = call.result().groups
    assert (group.row, group.attempts) == (0, 2)


@pytest.mark.parametrize(("policy", "rows"), [("fifo", [0, 1]), ("staleness", [1, 0])])
def test_the_replay_policy_orders_delivery(cluster, policy, rows):
    cluster.start(ONE, max_staleness=None, enable_partial_rollout=True, replay_policy=policy)
    cluster.simulator.faults(hold_all_at=0)
    cluster.leave_request(step=1, size=3)
    cluster.simulator.until_held(3)
    cluster.simulator.release(1, 2)
    cluster.until_counts(completed=2)
    cluster.step(1, size=1)
    cluster.simulator.faults()

    # Row 0 is the older group, and the one that is left of step 0 has the older tokens.
    assert [min(row, 1) for row in rows_of(cluster.batch(2))] == rows


def test_continuous_runs_ahead_as_far_as_staleness_allows(cluster):
    cluster.start(ONE, strategy="continuous", max_staleness=2, over_sample_threshold=0)
    assert cluster.simulator.requests == [], "production begins with the first call"

    cluster.batch(1, size=4)
    cluster.until_counts(completed=8, running=0)
    assert len(cluster.simulator.requests) == 12

    cluster.update(1)
    cluster.until_counts(completed=12, running=0)
    assert [cluster.step(step, size=4).stats.staleness_max for step in (2, 3, 4)] == [1, 2, 2]


def test_continuous_recalls_work_that_could_only_arrive_too_stale(cluster):
    cluster.start(
        ONE, strategy="continuous", on_stale="expire", max_staleness=0, over_sample_threshold=1
    )
    cluster.simulator.faults(hold_all_at=1)
    call = cluster.batch_later(1, size=1)
    cluster.simulator.until_held(2)
    cluster.simulator.release(0)
    call.result()

    cluster.until_counts(expired=1, running=0)
    assert len(cluster.simulator.requests) == 2


def test_a_restart_at_step_50_admits_no_more_than_an_unbroken_run(cluster):
    buffer = cluster.start(
        ONE, strategy="continuous", on_stale="expire", over_sample_threshold=0.25
    )
    cluster.weights[50] = str(cluster.checkpoint(50))
    buffer.start(model_step=50, path=cluster.weights[50])
    cluster.batch(51, size=4)
    cluster.until_counts(completed=5, running=0)

    cluster.restart_buffer()
    cluster.until_ready(1)
    cluster.update(51)

    cluster.until_counts(completed=9, running=0)
    assert len(cluster.simulator.requests) == 13


def test_production_stops_at_the_cap_when_the_trainer_stops_asking(cluster):
    cluster.start(ONE, strategy="continuous", max_staleness=None, max_buffered_batches=3)

    cluster.batch(1, size=5)

    cluster.until_counts(completed=15, running=0)
    assert cluster.client.status().waiting_for == "the trainer to ask for it"
    assert len(cluster.simulator.requests) == 20


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_keys_and_memory_level_off_over_500_steps(cluster, start_redis, monkeypatch):
    monkeypatch.setattr("rolloutd.buffer.rules.rejected.GROUPS_KEPT", 10)
    cluster.redis_url = start_redis()
    rows = [{"question": "x" * (200 if n % 7 == 0 else 5)} for n in range(70)]
    filtering = {"name": "plugins:every_nth_row", "options": {"n": 2}}
    cluster.start(
        task(rows=rows, group_size=1, filter=filtering),
        strategy="async",
        on_stale="expire",
        over_sample_threshold=1,
        max_staleness=0,
        history_steps=100,
        simulator={"context_length": 128, "speedup": 1000},  # The long prompts fail.
    )
    sizes, stats = {}, []
    with redis.Redis.from_url(cluster.redis_url) as client:
        for step in range(1, 501):
            stats.append(cluster.step(step, size=1).stats)
            if step % 100 == 0:
                used = [client.memory_usage(key, samples=0) for key in client.keys()]  # noqa: SIM118
                sizes[step] = len(used), sum(filter(None, used))  # The sweeper deletes meanwhile.

    for counter in "filtered_samples", "failed_samples", "leftover_expired":
        assert sum(getattr(s, counter) for s in stats[250:]) > 10
    assert max(keys for keys, _ in sizes.values()) < 50
    assert sizes[500][1] < 1.5 * sizes[200][1]
    until(lambda: sum(cluster.client.status().counts.values()) == len(cluster.stored()))


@pytest.mark.parametrize("strategy", ["async", "continuous"])
def test_the_last_batch_that_may_hold_a_group_waits_for_it_and_names_it(cluster, strategy):
    buffer = cluster.start(ONE, strategy=strategy, over_sample_threshold=1, max_buffered_batches=2)
    cluster.simulator.faults(hold_all_at=1)
    call = cluster.batch_later(1, size=1)
    cluster.simulator.until_held(2)
    cluster.simulator.release(1)
    assert rows_of(call.result()) == [1]
    cluster.update(1)

    call = cluster.batch_later(2, size=1)
    cluster.simulator.until_held(2)
    cluster.simulator.release(2)
    cluster.until_counts(completed=1, running=1)
    until(lambda: re.search(r"due: group 1 \(\d+ tokens so far\)", buffer.status().waiting_for))
    cluster.restart_buffer()
    cluster.simulator.faults()

    batch = call.result()
    cluster.check_tokens(batch)
    assert (rows_of(batch), batch.stats.staleness_max, batch.stats.discarded_tokens) == ([0], 1, 0)


def test_under_mask_no_batch_waits_and_a_late_group_keeps_its_fresh_tokens(cluster):
    spec = task(group_size=1, judge="plugins:length")
    cluster.start(spec, strategy="async", on_stale="mask", over_sample_threshold=1)
    cluster.simulator.faults(hold_all_at=1)
    for step in 1, 2:
        assert rows_of(finish_only(cluster, step, 1, held=2, rows=[step])) == [step]
        cluster.update(step)

    batch = finish_only(cluster, 3, 1, held=2, rows=[0])

    (rollout,) = batch.groups[0].rollouts
    assert rollout.reward == len(rollout.response_ids)
    assert rollout.response_mask.tolist() == (rollout.response_model_steps >= 1).tolist()
    assert batch.stats.masked_tokens == len(rollout.response_ids) - batch.trainable_tokens > 0


def test_a_group_that_is_put_takes_the_place_of_one_that_can_be_generated_again(cluster):
    buffer = cluster.start(strategy="continuous")
    delivered = list(cluster.step(1).groups)  # The first two to finish, which may be any.
    cluster.until_counts(completed=4)

    (put,) = buffer.put_groups([outside_group(model_step=1)]).group_ids

    for step in range(2, 5):
        delivered += cluster.batch(step).groups
        cluster.update(step)
    assert put in [group.group_id for group in delivered]
    assert sorted(group.row for group in delivered if group.group_id != put) == list(range(7))
