"""A call never hangs in silence: it fills, or ends with the reason."""

import io
import os
import pty

import pytest

import rolloutd
from rolloutd.client.progress import ProgressBar
from rolloutd.v1.buffer_pb2 import Progress
from tests.support.cluster import rows_of, task
from tests.support.loop import until


def test_a_request_that_is_never_answered_times_out_and_the_batch_fills(cluster):
    cluster.start(inference={"request_timeout_s": 0.3, "abort_timeout_s": 0.3})
    cluster.simulator.faults(hang_requests=1)

    batch = cluster.batch(1)

    cluster.check_tokens(batch)
    assert (rows_of(batch), len(cluster.simulator.requests)) == ([0, 1], 5)


@pytest.mark.parametrize("fault", ["fail_requests", "drop_requests"])
def test_a_few_engine_errors_are_retried(cluster, fault):
    cluster.start(task(group_size=1))
    cluster.simulator.faults(**{fault: 3})

    assert rows_of(cluster.batch(1, size=1)) == [0]


@pytest.mark.slow
def test_a_group_that_keeps_failing_is_replaced_and_keeps_its_error(cluster):
    cluster.start(task(group_size=1))
    cluster.simulator.faults(fail_on_token=cluster.model.tokenizer.encode(" 0")[-1])

    batch = cluster.batch(1, size=1)

    assert (rows_of(batch), batch.stats.failed_samples) == ([1], 1)
    assert "failed 5 times: SGLang answered 500" in cluster.stored()[1]["error"]


def test_a_full_queue_is_no_failure(cluster):
    cluster.start(
        simulator={"max_running_requests": 1, "max_queued_requests": 1},
        inference={"max_concurrency": 4},
    )

    cluster.simulator.faults(hold_all_at=1)
    call = cluster.batch_later(1)
    until(lambda: len(cluster.simulator.requests) > 4)
    cluster.simulator.faults()

    batch = call.result()

    assert (rows_of(batch), batch.stats.failed_samples) == ([0, 1], 0)


@pytest.mark.slow
def test_a_judge_that_always_raises_ends_the_call_and_shows_in_the_status(cluster):
    buffer = cluster.start(task(judge="plugins:raises"), max_rejected_streak=6)

    with pytest.raises(rolloutd.Stalled, match="RuntimeError: the reward server is on fire"):
        cluster.batch(1)

    status = buffer.status()
    assert status.tasks["sums"].suspended
    assert "on fire" in status.tasks["sums"].last_error
    assert "on fire" in status.waiting_for
    assert 6 <= status.tasks["sums"].position <= 7, "it does not burn through the dataset"
    with pytest.raises(rolloutd.Stalled):
        cluster.batch(1)
    assert buffer.status().tasks["sums"].position >= 12, "the next call tries again"


def test_a_judge_that_fails_a_whole_dataset_is_named_in_place_of_its_end(cluster):
    buffer = cluster.start(task(rows=3, dataset={"epochs": 1}, judge="plugins:raises"))

    with pytest.raises(rolloutd.DatasetExhausted, match="on fire"):
        cluster.batch(1)

    status = buffer.status()
    assert status.waiting_for.startswith("a requeue: task sums has run out of prompts, as 3 of 3")
    assert "on fire" in status.waiting_for
    assert status.limited_by == ""


def test_the_trainer_is_not_blamed_while_the_run_is_paused_or_has_no_worker(cluster):
    buffer = cluster.start()
    cluster.step(1)
    until(lambda: buffer.status().limited_by == "trainer")
    buffer.pause_produce()
    assert buffer.status().limited_by == ""
    buffer.continue_produce()
    assert buffer.status().limited_by == "trainer"

    cluster.services.pop().stop()
    cluster.batch_later(2)

    until(lambda: "no inference service is connected" in buffer.status().waiting_for)
    assert buffer.status().limited_by == ""


@pytest.mark.parametrize("strategy", ["sync", "async", "continuous"])
def test_equal_rewards_under_mixed_rewards_end_the_call_with_the_counts(cluster, strategy):
    equal = task(judge="plugins:constant", filter="mixed_rewards")
    cluster.start(equal, strategy=strategy, max_rejected_streak=10)

    with pytest.raises(rolloutd.Stalled, match=r"generated (\d+) groups: 0 kept, \1 filtered"):
        cluster.batch(1)


def test_with_no_workers_the_call_says_so_and_ends(cluster):
    cluster.start(workers=0, stall_timeout_s=0.5)

    with pytest.raises(rolloutd.Stalled, match="no inference service is connected"):
        cluster.batch(1)
    with pytest.raises(rolloutd.WeightsRejected, match="no inference service is connected"):
        cluster.client.start()


@pytest.mark.parametrize(("strategy", "step"), [("sync", 2), ("async", 2), ("continuous", 3)])
def test_waiting_for_weights_that_nobody_loads_ends_sooner(cluster, strategy, step):
    cluster.start(strategy=strategy, over_sample_threshold=0, weights_wait_s=0.3)
    for earlier in range(1, step):
        cluster.batch(earlier)

    with pytest.raises(rolloutd.WeightsNeeded, match="needs the weights of model step 1"):
        cluster.batch(step)

    assert len(cluster.simulator.requests) == 4 * (step - 1)


def test_a_fast_rank_waits_for_the_weights_and_then_gets_its_batch(cluster):
    buffer = cluster.start()
    cluster.batch(1)
    call = cluster.batch_later(2)
    until(lambda: buffer.status().waiting_for.startswith("the weights of model step 1"))

    cluster.update(1)

    assert call.result().stats.staleness_max == 0


def test_a_paused_run_says_that_it_is_paused(cluster):
    buffer = cluster.start()
    buffer.pause_produce()
    cluster.restart_buffer()
    call = cluster.batch_later(1)
    until(lambda: "paused" in buffer.status().waiting_for)
    assert cluster.simulator.requests == []

    buffer.continue_produce()

    assert rows_of(call.result()) == [0, 1]


def test_an_unreachable_buffer_is_named(cluster):
    with (
        rolloutd.Client(cluster.address, connect_timeout=0.2) as client,
        pytest.raises(rolloutd.Unavailable, match=cluster.address),
    ):
        client.status()


def test_the_progress_bar_draws_plain_text_and_only_on_a_terminal():
    progress = Progress(ready=1, needed=4, waiting_for="a judge\x1b[31m")
    screen, terminal = pty.openpty()
    with os.fdopen(terminal, "w") as stream:
        ProgressBar(stream, "step 7").show(progress)
        assert os.read(screen, 1000).endswith(b"step 7 [#####---------------] 1/4 a judge [31m")
        progress.due = "group 9 (3,200 tokens so far)"
        ProgressBar(stream, "step 7").show(progress)
        assert os.read(screen, 1000).endswith(b"1/4 due: group 9 (3,200 tokens so far)")
    os.close(screen)

    ProgressBar(file := io.StringIO(), "step 7").show(progress)
    assert file.getvalue() == ""
