"""Evaluate, and batches of a trainer's own prompts."""

import contextlib
import itertools

import grpc
import numpy as np
import pytest

import rolloutd
from rolloutd.client import streams
from rolloutd.inference.jobs.replacement import TRIES
from rolloutd.v1.buffer_pb2 import EvaluateRequest
from rolloutd.v1.buffer_pb2_grpc import BufferServiceStub
from tests.support.cluster import outside_group, questions, rollouts_of, rows_of, task
from tests.support.loop import until

HELD_OUT = task(
    "held-out",
    rows=[row | {"data_source": "ab"[n // 3]} for n, row in enumerate(questions(5))],
    dataset={"shuffle": True},
    group_size=4,
    judge={"name": "plugins:wins_by_row", "scope": "group"},
    sampling={"max_tokens": 20},
)


def test_an_evaluation_gives_metrics_overall_and_by_source_and_leaves_training_alone(cluster):
    buffer = cluster.start(eval_tasks=[HELD_OUT], strategy="async")
    cluster.step(1)
    before = buffer.status()

    result = buffer.evaluate()

    cluster.check_tokens(result)
    assert (result.task_name, result.model_step, rows_of(result)) == (
        "held-out",
        1,
        [0, 1, 2, 3, 4],
    )
    metrics, rollouts = result.metrics, rollouts_of(result)
    assert (metrics.groups, metrics.rollouts, metrics.reward_mean, metrics.accuracy) == (
        5,
        20,
        0.5,
        0.5,
    )
    # With 0 to 4 of 4 right, two draws find one with chances 0, 1/2, 5/6, 1 and 1.
    assert metrics.pass_at_k == pytest.approx({1: 0.5, 2: (1 / 2 + 5 / 6 + 2) / 5, 4: 0.8})
    assert metrics.response_tokens_mean == np.mean([len(r.response_ids) for r in rollouts])
    assert (
        0 < metrics.truncated_fraction == np.mean([r.finish_reason == "length" for r in rollouts])
    )
    assert {name: own.accuracy for name, own in result.by_source.items()} == {"a": 0.25, "b": 0.875}
    after = buffer.status()
    assert (after.counts, after.tasks) == (before.counts, before.tasks)
    assert buffer.query().total == sum(before.counts.values())
    assert cluster.batch(2).stats.raw_rewards_count == 0


def test_it_holds_the_weights_and_goes_ahead_of_background_production(cluster):
    buffer = cluster.start(
        eval_tasks=[HELD_OUT],
        strategy="continuous",
        max_staleness=None,
        inference={"max_concurrency": 2},
    )
    cluster.batch(1, size=1)
    cluster.until_counts(completed=4)
    cluster.simulator.faults(hold_all_at=1)
    evaluating = cluster.threads.submit(buffer.evaluate, "held-out")
    cluster.simulator.until_held(4)
    cluster.batch(2, size=1)  # This makes room for another training group.
    updating, sent = cluster.threads.submit(cluster.update, 2), len(cluster.simulator.requests)

    cluster.simulator.faults()

    steps = {int(step) for r in rollouts_of(evaluating.result()) for step in r.response_model_steps}
    assert (steps, updating.result().weights_version[0]) == ({0}, "2")
    budgets = [r["sampling_params"]["max_new_tokens"] for r in cluster.simulator.requests[sent:]]
    assert budgets[:16] == [20] * 16
    assert buffer.evaluate().model_step == 2


def leave_before_the_last_group(cluster):
    cluster.simulator.faults(hold_next_at=[1])
    with grpc.insecure_channel(cluster.address) as channel:
        request = EvaluateRequest(task_name="held-out")
        stream = BufferServiceStub(channel).Evaluate(request, timeout=60)
        assert any(one.progress.waiting_for.startswith("1 more groups") for one in stream)
        stream.cancel()
    cluster.simulator.until_held(0)


def test_an_evaluation_that_times_out_says_what_it_waits_for(cluster):
    buffer = cluster.start(eval_tasks=[HELD_OUT])
    cluster.simulator.faults(hold_all_at=0)

    def says_so():
        with pytest.raises(rolloutd.Timeout) as timeout:
            buffer.evaluate(timeout=1)
        return "waiting for 5 more groups" in str(timeout.value)

    assert until(says_so)


def test_a_repeat_goes_on_from_where_the_last_call_stopped(cluster):
    buffer = cluster.start(eval_tasks=[HELD_OUT])
    leave_before_the_last_group(cluster)
    cluster.restart_buffer()

    assert buffer.evaluate().metrics.rollouts == 20
    assert len(cluster.simulator.requests) == 21


@pytest.mark.slow
def test_two_evaluations_at_once_each_cost_what_they_cost_alone(cluster):
    tasks = [task(name, rows=300, group_size=1) for name in "ab"]
    buffer = cluster.start(eval_tasks=tasks, simulator={"speedup": 1000})

    results = list(cluster.threads.map(lambda name: buffer.evaluate(name, timeout=30), "abab"))

    assert [(result.task_name, len(result.groups)) for result in results] == [
        (name, 300) for name in "abab"
    ]
    assert len(cluster.simulator.requests) == 600


def test_another_evaluation_leaves_the_progress_of_one_whose_caller_left(cluster):
    buffer = cluster.start(eval_tasks=[HELD_OUT, task("other", rows=1, group_size=1)])
    leave_before_the_last_group(cluster)

    assert buffer.evaluate("other").metrics.rollouts == 1

    assert buffer.evaluate("held-out").metrics.rollouts == 20
    assert len(cluster.simulator.requests) == 22
    cluster.step(1)
    buffer.evaluate("other")
    assert [g["task_name"] for g in cluster.stored().values() if "origin" in g] == ["other"]


@pytest.mark.parametrize("meanwhile", ["new weights", "a fresh start"])
@pytest.mark.slow
def test_a_slow_reader_gets_its_whole_result_whatever_comes_next(cluster, meanwhile):
    rows = [row | {"answer": "x" * 20_000} for row in questions(800)]  # More than sockets hold.
    buffer = cluster.start(
        eval_tasks=[task("e", rows=rows, group_size=1)], simulator={"speedup": 1000}
    )
    with grpc.insecure_channel(cluster.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        stream = BufferServiceStub(channel).Evaluate(EvaluateRequest(), timeout=100)
        first = next(message for message in stream if not message.HasField("progress"))

        if meanwhile == "new weights":
            cluster.step(1)
            assert buffer.evaluate().model_step == 1
        else:
            buffer.start(fresh=True)

        result = streams.as_evaluation(streams.receive(itertools.chain([first], stream)))
    cluster.check_tokens(result)
    assert (result.model_step, rows_of(result)) == (0, list(range(800)))


def test_a_repeat_tries_the_failed_groups_again(cluster, monkeypatch):
    monkeypatch.setattr("rolloutd.buffer.datasets.source.CHECKED_AT_START", 3)
    rows = [*questions(3), {"question": ""}]
    spec = task("e", rows=rows, group_size=1, judge="plugins:fails_while_flagged")
    buffer = cluster.start(eval_tasks=[spec])
    (cluster.folder / "busy").touch()
    assert buffer.evaluate().metrics.failed_groups == 2
    (cluster.folder / "busy").unlink()

    result = buffer.evaluate()

    assert [group.status for group in result.groups] == ["completed"] * 3 + ["failed"]
    assert len(cluster.simulator.requests) == 3 + TRIES


def test_failures_and_skipped_prompts_are_counted_and_score_nothing(cluster):
    judge = {"name": "plugins:misbehaves_on_row", "options": {"1": "exit"}}
    rows = [*questions(3), {"question": "x" * 99}]
    spec = task("e", rows=rows, group_size=1, judge=judge, dataset={"max_prompt_tokens": 50})

    result = cluster.start(eval_tasks=[spec]).evaluate("e")

    assert (result.metrics.failed_groups, result.metrics.reward_mean, result.skipped_prompts) == (
        1,
        0.5,
        1,
    )
    assert "ended its process" in result.groups[1].rollouts[0].error


def test_it_says_why_it_cannot_run(cluster):
    buffer = cluster.start(eval_tasks=[HELD_OUT], workers=0, stall_timeout_s=0.3)

    with pytest.raises(rolloutd.NotFound, match="did you mean 'held-out'"):
        buffer.evaluate("heldout")
    with pytest.raises(rolloutd.Stalled, match="no inference service is connected"):
        buffer.evaluate()
    buffer.pause_produce()
    with pytest.raises(rolloutd.Conflict, match="production is paused"):
        buffer.evaluate()


def of_prompts(cluster, step, prompts, **options):
    return cluster.client.produce_batch(train_step=step, prompts=prompts, **options)


def test_a_batch_of_prompts_is_exactly_those_in_order_with_no_filter(cluster):
    spec = task(judge="plugins:constant", filter="mixed_rewards")
    cluster.start(spec, strategy="continuous")
    prompts = [
        "A",
        [{"role": "user", "content": "B"}],
        np.array([5, 6]),
        {"question": "A", "answer": 4},
    ]

    batch = of_prompts(cluster, 1, prompts, group_size=3)

    cluster.check_tokens(batch)
    assert [group.messages[0]["content"] if group.messages else "" for group in batch.groups] == [
        "A",
        "B",
        "",
        "A",
    ]
    assert (rows_of(batch), batch.groups[3].label) == ([0, 1, 2, 3], 4)
    assert len({rollout.session_id for rollout in rollouts_of(batch)}) == 12
    assert (len(cluster.simulator.requests), batch.stats.produced_samples) == (12, 12)
    assert of_prompts(cluster, 1, prompts, group_size=3).replayed
    with pytest.raises(rolloutd.Conflict, match="other prompts"):
        of_prompts(cluster, 1, prompts[::-1], group_size=3)


def test_prompts_and_a_dataset_can_take_turns(cluster):
    cluster.start(strategy="continuous", max_staleness=None)
    assert len(cluster.batch(1).groups) == 2

    chosen = of_prompts(cluster, 2, ["Mine"])

    assert (chosen.groups[0].messages[0]["content"], chosen.stats.leftover_running) == ("Mine", 0)
    assert all(group.messages[0]["content"].startswith("What") for group in cluster.batch(3).groups)


def test_a_batch_of_prompts_counts_what_the_other_tasks_hold_and_made(cluster):
    buffer = cluster.start(task(), {"name": "outside"}, max_staleness=None)
    buffer.put_groups([outside_group(task_name="outside")])

    stats = of_prompts(cluster, 1, ["Mine"], task_name="sums").stats

    assert (stats.leftover_completed, stats.produced_samples) == (1, 4)


def test_one_failed_prompt_fails_the_call_and_a_repeat_redoes_only_that_one(cluster):
    cluster.start({"judge": {"name": "plugins:fails_while_flagged"}, "group_size": 1})
    (cluster.folder / "busy").touch()
    with pytest.raises(rolloutd.Stalled, match=r"prompt 1 failed.*flagged"):
        of_prompts(cluster, 1, ["A", "B"])
    (cluster.folder / "busy").unlink()

    assert rows_of(of_prompts(cluster, 1, ["A", "B"])) == [0, 1]
    assert len(cluster.simulator.requests) == 2 + TRIES


def test_other_prompts_replace_those_of_a_call_that_was_given_up(cluster):
    cluster.start({"judge": "none", "group_size": 1})
    cluster.simulator.faults(hold_next_at=[1])
    with pytest.raises(rolloutd.Timeout):
        of_prompts(cluster, 1, ["A"], timeout=0.5)

    def taken():
        with contextlib.suppress(rolloutd.Conflict):  # Until the buffer has seen the caller go.
            return of_prompts(cluster, 1, ["B"])

    assert until(taken).groups[0].messages[0]["content"] == "B"
    cluster.simulator.until_held(0)


@pytest.mark.parametrize(
    ("prompts", "options", "words"),
    [
        (["A", ""], {}, "prompt 1: .*not empty"),
        ([[10**6]], {}, "prompt 0: token id 1000000"),
        (["x" * 5000], {}, "prompt 0: .*exceed the limit"),
        (["A"], {"batch_size": 2}, "batch_size is 2"),
        (["A"], {"task_name": "other"}, "no task 'other'"),
        ([], {}, "at least one"),
    ],
)
def test_a_bad_prompt_is_named(cluster, prompts, options, words):
    cluster.start(workers=0)

    with pytest.raises(rolloutd.InvalidRequest, match=words):
        of_prompts(cluster, 1, prompts, **options)
