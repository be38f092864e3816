"""An interrupted rollout keeps its tokens, and ends as an unbroken one would."""

import numpy as np
import pytest

from tests.support.cluster import rollouts_of, task
from tests.support.loop import until
from tests.support.models import EOS


def of_length(tokens, **settings):
    return {"median_tokens": tokens, "prompt_sigma": 0, "rollout_sigma": 0} | settings


def break_and_continue(cluster):
    cluster.simulator.until_held(1)
    cluster.client.pause_produce()
    cluster.client.continue_produce()


def only_rollout(batch):
    (rollout,) = rollouts_of(batch)
    return rollout


def test_a_pause_ends_despite_late_requests_and_a_busy_judge(cluster, tmp_path):
    buffer = cluster.start(task(judge="plugins:busy_while_flagged"), simulator=of_length(30))
    simulator = cluster.simulator
    (tmp_path / "busy").touch()
    simulator.faults(hold_all_at=5)
    call = cluster.batch_later(1, size=3)
    simulator.until_held(6)
    simulator.release(0)
    until((tmp_path / "judging").exists)
    simulator.faults(hold_all_at=5, arrival_delay_s=0.3)
    cluster.loop.call(simulator.state.abort_all)  # They are sent again, and arrive late.
    until(lambda: len(simulator.requests) == 10)

    buffer.pause_produce(timeout=5)

    assert not simulator.state.engine.busy
    assert not simulator.state.open
    groups = list(cluster.stored().values())
    assert [group["status"] for group in groups] == ["aborted"] * 3
    assert not any("reward" in rollout for group in groups for rollout in group["rollouts"])
    (tmp_path / "busy").unlink()
    simulator.faults()
    buffer.continue_produce()
    cluster.check_tokens(call.result())
    assert len(simulator.requests) == 14, (
        "the group that only lacked its rewards was not sent again"
    )


def test_a_request_that_times_out_is_aborted_on_its_worker_before_the_retry(cluster):
    cluster.start(
        task(group_size=1), workers=2, simulator=of_length(30), inference={"request_timeout_s": 0.3}
    )
    for simulator in cluster.simulators:
        simulator.faults(hold_next_at=[10])
        simulator.state.journal.clear()

    batch = cluster.batch(1, size=1)

    busy, idle = sorted(cluster.simulators, key=lambda simulator: not simulator.paths)
    assert busy.paths[:2] == ["/generate", "/abort_request"]
    assert [len(r["input_ids"]) - len(batch.groups[0].prompt_ids) for r in busy.requests] == [0, 10]
    assert busy.requests[0]["rid"] != busy.requests[1]["rid"]
    assert idle.paths == [], "a session stays on its worker"
    cluster.check_tokens(batch)


def test_an_ignored_abort_is_repeated_before_the_cache_is_flushed(cluster):
    cluster.start(task(group_size=1), max_staleness=None, enable_partial_rollout=True)
    simulator = cluster.simulator
    cluster.batch(1, size=1)
    simulator.faults(hold_next_at=[3], ignore_aborts=2)
    call = cluster.batch_later(2, size=1)
    simulator.until_held(1)
    simulator.state.journal.clear()

    cluster.update(1)

    assert simulator.paths[:3] == ["/abort_request"] * 3
    assert only_rollout(call.result()).response_model_steps[:4].tolist() == [0, 0, 0, 1]


def test_a_worker_that_never_stops_is_reported_failed_and_recovers_when_it_does(cluster):
    cluster.start(task(group_size=1), max_staleness=None, inference={"abort_timeout_s": 0.3})
    stuck = cluster.simulator
    cluster.batch(1, size=1)
    stuck.faults(hold_next_at=[3], ignore_aborts=10**6, ignore_disconnects=True)
    call = cluster.batch_later(2, size=1)
    stuck.until_held(1)
    cluster.start_inference(cluster.add_simulator())
    cluster.until_ready(2)

    with pytest.warns(UserWarning, match="goes on after being aborted"):
        cluster.update(1)

    assert stuck.paths.count("/flush_cache") > 2
    assert [worker.state for worker in cluster.client.status().workers] == ["failed", "ready"]
    cluster.check_tokens(call.result())
    stuck.faults()
    cluster.until_ready(2)


def test_an_abort_with_no_logprobs_keeps_the_earlier_tokens(cluster):
    cluster.start(task(group_size=1), simulator=of_length(30))
    cluster.simulator.faults(hold_next_at=[7, 0, 4])
    call = cluster.batch_later(1, size=1)
    break_and_continue(cluster)
    cluster.simulator.state.faults.bare_aborts = True
    break_and_continue(cluster)
    break_and_continue(cluster)

    batch = call.result()

    prompt = len(batch.groups[0].prompt_ids)
    assert [len(r["input_ids"]) - prompt for r in cluster.simulator.requests] == [0, 7, 7, 7]
    assert len(only_rollout(batch).response_ids) == 30
    cluster.check_tokens(batch)


def test_each_continuation_asks_only_for_what_is_left_of_the_budget(cluster):
    cluster.start(task(group_size=1), simulator=of_length(500))
    cluster.simulator.faults(hold_next_at=[40, 30])
    call = cluster.batch_later(1, size=1)
    break_and_continue(cluster)
    break_and_continue(cluster)

    rollout = only_rollout(call.result())

    budgets = [r["sampling_params"]["max_new_tokens"] for r in cluster.simulator.requests]
    assert budgets == [100, 60, 30]
    assert (len(rollout.response_ids), rollout.finish_reason) == (100, "length")


def test_a_full_context_ends_the_rollout(cluster):
    cluster.start(task(group_size=1), simulator=of_length(500, context_length=64))

    batch = cluster.batch(1, size=1)

    assert only_rollout(batch).finish_reason == "context_limit"
    assert len(cluster.simulator.requests) == 1


def test_a_refusal_for_context_length_is_not_retried(cluster):
    cluster.start(task(group_size=1), simulator=of_length(500))
    cluster.simulator.faults(hold_next_at=[40])
    call = cluster.batch_later(1, size=1)
    cluster.simulator.until_held(1)
    cluster.simulator.state.max_req_input_len = 50  # Less than the server said.
    break_and_continue(cluster)

    rollout = only_rollout(call.result())

    assert (len(rollout.response_ids), rollout.finish_reason) == (40, "context_limit")
    assert len(cluster.simulator.requests) == 2


def across_an_update(cluster, **production):
    """Seven tokens at step 0, a weight update, and then the rest of twelve."""
    cluster.start(task(group_size=1), strategy="async", simulator=of_length(12), **production)
    cluster.simulator.faults(hold_all_at=7)
    call = cluster.batch_later(1, size=1)
    cluster.simulator.until_held(2)
    cluster.simulator.release(0)
    assert call.result().stats.leftover_aborted == 1
    cluster.update(1)
    cluster.simulator.state.journal.clear()
    cluster.simulator.faults(hold_all_at=1)
    call = cluster.batch_later(2, size=1)
    cluster.simulator.until_held(2)
    cluster.simulator.release(1)
    batch = call.result()
    cluster.check_tokens(batch)
    return batch


@pytest.mark.parametrize(("bound", "mask"), [(None, [1] * 12), (0, [0] * 7 + [1] * 5)])
def test_tokens_from_before_an_update_keep_their_step(cluster, bound, mask):
    batch = across_an_update(cluster, max_token_staleness=bound)

    rollout = only_rollout(batch)
    assert rollout.response_model_steps.tolist() == [0] * 7 + [1] * 5
    assert rollout.response_mask.tolist() == mask
    assert (batch.groups[0].staleness, batch.groups[0].attempts) == (1, 0)
    assert only_rollout(cluster.batch(2, size=1)).response_mask.tolist() == mask


def test_without_partial_rollout_an_update_starts_the_rollout_again(cluster):
    batch = across_an_update(cluster, enable_partial_rollout=False)

    sent = [request["input_ids"] for request in cluster.simulator.requests]
    assert batch.groups[0].prompt_ids.tolist() in sent
    assert only_rollout(batch).response_model_steps.tolist() == [1] * 12
    assert (batch.groups[0].attempts, batch.stats.discarded_tokens) == (1, 7)


def test_finished_rollouts_of_an_interrupted_group_are_kept(cluster):
    cluster.start(max_staleness=None, enable_partial_rollout=False, simulator=of_length(12))
    cluster.batch(1, size=1)
    cluster.simulator.faults(hold_next_at=[5])
    call = cluster.batch_later(2, size=1)
    until(lambda: len(cluster.simulator.requests) == 4 and len(cluster.simulator.state.open) == 1)
    cluster.simulator.until_held(1)

    cluster.update(1)

    steps = sorted(r.response_model_steps.tolist() for r in rollouts_of(call.result()))
    assert steps == [[0] * 12, [1] * 12]


def unbroken_and_broken(cluster, breaks):
    unbroken = only_rollout(cluster.batch(1, size=1))
    for at in breaks(unbroken):
        cluster.client.start(fresh=True)
        cluster.simulator.faults(hold_next_at=[at])
        call = cluster.batch_later(1, size=1)
        break_and_continue(cluster)
        broken = only_rollout(call.result())
        assert broken.response_ids.tolist() == unbroken.response_ids.tolist()
        assert broken.logprobs.tolist() == unbroken.logprobs.tolist()
        assert (broken.response, broken.finish_reason) == (
            unbroken.response,
            unbroken.finish_reason,
        )
    return unbroken


def test_a_break_anywhere_gives_the_same_rollout_even_on_the_last_token(cluster):
    cluster.start(task(group_size=1), simulator=of_length(9))

    unbroken = unbroken_and_broken(cluster, lambda _: [0, 1, 5, 8, 9])

    assert (len(unbroken.response_ids), unbroken.response_ids[-1]) == (9, EOS)


def test_min_tokens_counts_the_tokens_from_before_a_break(cluster):
    cluster.start(task(group_size=1, sampling={"min_tokens": 15}), simulator=of_length(4))

    assert len(unbroken_and_broken(cluster, lambda _: [6, 15]).response_ids) == 16


def test_a_stop_string_that_straddles_a_break_still_stops(cluster):
    cluster.start(task(group_size=1), simulator=of_length(80))
    stop = cluster.model.decode(only_rollout(cluster.batch(1, size=1)).response_ids[10:13])
    cluster.services.pop().stop()
    cluster.settings["tasks"][0]["sampling"]["stop"] = [stop]
    cluster.restart_buffer()
    cluster.start_inference(cluster.simulator)
    cluster.client.start(fresh=True)

    unbroken = unbroken_and_broken(cluster, lambda _: [10, 13, 11, 12])

    assert (len(unbroken.response_ids), unbroken.finish_reason) == (13, "stop")
    assert cluster.simulator.requests[-1]["sampling_params"]["max_new_tokens"] <= len(stop)


@pytest.mark.parametrize(
    ("layers", "experts", "dtype"),
    [(3, 64, np.uint8), (2500, 300, np.uint16)],
    ids=["small", "5MB"],
)
def test_routed_experts_survive_a_break_and_any_size(cluster, layers, experts, dtype):
    cluster.start(
        task(group_size=1, return_routed_experts=True, sampling={"max_tokens": 500}),
        max_staleness=None,
        enable_partial_rollout=True,
        simulator=of_length(500, expert_layers=layers, experts=experts, speedup=300),
    )
    cluster.batch(1, size=1)
    cluster.simulator.faults(hold_next_at=[200])
    call = cluster.batch_later(2, size=1)
    cluster.simulator.until_held(1)
    cluster.update(1)

    (group,) = call.result().groups

    got, ids = (
        group.rollouts[0].routed_experts,
        [*group.prompt_ids, *group.rollouts[0].response_ids],
    )
    old, new = (
        cluster.simulator.state.model.experts(np.array(ids, np.int64), 0, cluster.weights[s])
        for s in (0, 1)
    )
    edge = len(group.prompt_ids) + 199
    assert (got.shape, got.dtype) == ((len(ids) - 1, layers, 2), dtype)
    assert np.array_equal(got.reshape(len(got), -1), np.concatenate([old[:edge], new[edge:]]))


def test_a_service_that_stops_hands_its_tokens_to_another(cluster):
    cluster.start(simulator=of_length(30))
    cluster.simulator.faults(hold_all_at=10)
    call = cluster.batch_later(1)
    cluster.simulator.until_held(4)

    cluster.services.pop().stop()
    cluster.start_inference(other := cluster.add_simulator(**of_length(30)))

    batch = call.result()
    cluster.check_tokens(batch)
    assert {r["sampling_params"]["max_new_tokens"] for r in other.requests} == {90}
