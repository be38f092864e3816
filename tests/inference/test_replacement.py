"""A failure costs one rollout a new try, and an outage costs only time."""

import contextlib
import http.server
import json
import threading
import warnings

import pytest

import rolloutd
from rolloutd.config import Config
from tests.support.cluster import free_port, rollouts_of, rows_of, task
from tests.support.loop import until

OWN = """
import pathlib
import rolloutd

def unlucky(session_id):
    return session_id % 4 == 0

def score(context):
    if unlucky(context.rollout.session_id):
        raise ValueError("unlucky")
    return {"reward": 1, "form": context.group.row % 2}

def score_all(context):
    if unlucky(context.group.rollouts[0].session_id):
        raise ValueError("unlucky")
    return [1] * len(context.group.rollouts)

async def act(context):
    await context.generate()
    if unlucky(context.session_id):
        raise ValueError("unlucky")

def when_up(context):
    if pathlib.Path(__file__).with_name("down").exists():
        raise rolloutd.Unavailable("the cluster is down")
    return 1

async def act_when_up(context):
    await context.generate()
    when_up(context)

def unless_row_0(context):
    return 1 / context.group.row

def all_but_the_last(context):
    return context.options["reward"] if context.group.row < 3 else 1 / 0
"""


@pytest.fixture(autouse=True)
def _own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)


def seeds_of(cluster):
    return [body["sampling_params"]["sampling_seed"] for body in cluster.simulator.requests]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"judge": "own:score"}, "judge"), ({"agent": "own:act"}, "agent")],
    ids=["judge", "agent"],
)
def test_only_the_rollout_that_raised_is_sampled_again(cluster, settings, cause):
    cluster.start(task(group_size=4, **settings))

    with pytest.warns(UserWarning, match=f"replace.*{cause}"):
        batch = cluster.batch(1, size=4)

    replaced = batch.stats.replaced_rollouts
    cluster.check_tokens(batch)
    assert (rows_of(batch), batch.stats.failed_samples) == ([0, 1, 2, 3], 0)
    assert sum(r.replaced[:1] == [cause] for r in rollouts_of(batch)) == replaced[cause]
    assert all(rollout.session_id % 4 for rollout in rollouts_of(batch))
    assert (list(replaced), batch.stats.replaced_share) == ([cause], replaced[cause] / 16)
    assert 16 + replaced[cause] <= len(set(seeds_of(cluster))) <= 16 + 2 * replaced[cause] < 28
    assert batch.stats.as_dict()[f"replaced_rollouts/{cause}"] == replaced[cause]


@pytest.mark.filterwarnings("ignore:.*replace")
def test_a_judge_of_whole_groups_has_its_group_sampled_again(cluster):
    cluster.start(task(judge={"name": "own:score_all", "scope": "group"}))

    batch = cluster.batch(1, size=8)

    assert rows_of(batch) == list(range(8))
    assert batch.stats.replaced_rollouts["judge"] % 2 == 0


@pytest.mark.filterwarnings("ignore:.*replace")
def test_replacements_are_repeatable_and_outlast_a_resume(cluster):
    buffer = cluster.start(task(group_size=4, judge="own:score"))
    cluster.ready_groups(1, 4)
    buffer.save("ready")
    first = cluster.batch(1, size=4)

    buffer.resume("ready", replace=True)
    resumed = cluster.batch(1, size=4)
    buffer.start(fresh=True)
    again = cluster.batch(1, size=4)

    assert first.stats.replaced_rollouts
    for other in resumed, again:
        assert other.stats.replaced_rollouts == first.stats.replaced_rollouts
        assert [r.session_id for r in rollouts_of(other)] == [
            r.session_id for r in rollouts_of(first)
        ]


def test_a_group_fails_after_three_tries_and_a_requeue_has_new_seeds(cluster):
    buffer = cluster.start(
        task(rows=2, dataset={"epochs": 1}, group_size=1, judge="own:unless_row_0")
    )
    assert rows_of(cluster.batch(1)) == [1]
    assert len(set(seeds_of(cluster))) == 4
    cluster.update(1)

    cluster.api("POST", "groups/requeue", {"where": {"status": "failed"}, "confirm": True})
    with pytest.raises(rolloutd.DatasetExhausted):
        cluster.batch(2)

    assert len(set(seeds_of(cluster))) == 7
    assert "ZeroDivisionError" in buffer.status().tasks["sums"].last_error


def test_the_statistics_describe_the_rewards_and_the_cut_off_answers(cluster):
    cluster.start(task(judge="own:score", group_size=2, sampling={"max_tokens": 20}))

    with warnings.catch_warnings(action="ignore"):
        batch = cluster.batch(1, size=8)

    cut_off = [rollout.finish_reason == "length" for rollout in rollouts_of(batch)]
    assert 0 < batch.stats.truncated_share == sum(cut_off) / 16 < 1
    assert batch.stats.uniform_group_share == 1
    assert batch.stats.reward_parts_mean == {"form": 0.5}


class Grader(http.server.ThreadingHTTPServer):
    """`answer` gives the status for a request's body."""

    def __init__(self, port=0):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(handler):
                body = json.loads(handler.rfile.read(int(handler.headers["Content-Length"])))
                self.calls.append(body)
                status = self.answer(body)
                handler.send_response(200 if status == "page" else status)
                handler.send_header("Content-Length", "1")
                handler.end_headers()
                with contextlib.suppress(ConnectionError):  # The caller may have given up.
                    handler.wfile.write(b"<" if status == "page" else b"1")

            def log_message(handler, *_):
                pass

        super().__init__(("127.0.0.1", port), Handler)
        self.calls, self.answer = [], lambda body: 200
        threading.Thread(target=self.serve_forever, args=[0.05]).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)


def graded_at(port, **limits):
    return task(judge={"name": "http", "options": {"url": f"http://127.0.0.1:{port}"}, **limits})


def check_nothing_was_lost(cluster, batch, step):
    assert rows_of(batch) == [2 * step - 2, 2 * step - 1]
    assert (batch.stats.replaced_rollouts, batch.stats.discarded_tokens) == ({}, 0)
    assert len(cluster.simulator.requests) == 4 * step


@pytest.mark.sweep
@pytest.mark.parametrize("status", [502, 503, 500, 401])
def test_a_run_waits_for_a_grader_that_fails_every_call(cluster, status):
    with Grader() as grader:
        buffer = cluster.start(graded_at(grader.server_port))
        cluster.step(1)
        grader.answer = lambda body: status

        call = cluster.batch_later(2)
        until(lambda: f"the judge of task sums (got {status}" in buffer.status().waiting_for)
        until(lambda: len(grader.calls) > 4 + 4 * 3)  # More often than any rollout is tried.
        grader.answer = lambda body: 200

        check_nothing_was_lost(cluster, call.result(), 2)


@pytest.mark.parametrize("fault", [500, "page", "hang"])
def test_a_run_waits_for_a_grader_that_has_failed_from_the_start(cluster, fault):
    is_up = threading.Event()
    with Grader() as grader:
        grader.answer = lambda _: 200 if is_up.wait(20 if fault == "hang" else 0) else fault
        buffer = cluster.start(graded_at(grader.server_port, timeout_s=1, on_timeout=0))

        call = cluster.batch_later(1)
        until(lambda: "the judge of task sums" in buffer.status().waiting_for)
        is_up.set()

        check_nothing_was_lost(cluster, call.result(), 1)
        assert call.result().stats.reward_mean == 1


def test_an_agent_can_report_an_outage_and_keeps_its_tokens(cluster, tmp_path):
    (tmp_path / "down").touch()
    buffer = cluster.start(task(agent="own:act_when_up"))

    call = cluster.batch_later(1)
    until(lambda: "the agent of task sums (Unavailable: the cluster" in buffer.status().waiting_for)
    (tmp_path / "down").unlink()

    check_nothing_was_lost(cluster, call.result(), 1)


def test_a_run_waits_for_a_grader_that_is_not_up_yet_and_pauses_meanwhile(cluster):
    buffer = cluster.start(graded_at(port := free_port()))

    call = cluster.batch_later(1)
    until(lambda: "the judge of task sums (cannot reach" in buffer.status().waiting_for)
    buffer.pause_produce()
    buffer.continue_produce()

    with Grader(port):
        check_nothing_was_lost(cluster, call.result(), 1)


def test_a_grader_that_hangs_gives_no_score_for_an_overrun(cluster):
    is_up = threading.Event()
    with Grader() as grader:
        buffer = cluster.start(graded_at(grader.server_port, timeout_s=1, on_timeout=0))
        cluster.step(1)
        grader.answer = lambda body: is_up.wait(20) and 200

        call = cluster.batch_later(2)
        until(lambda: "the judge of task sums (did not finish" in buffer.status().waiting_for)
        is_up.set()

        assert call.result().stats.reward_mean == 1


def test_a_grader_that_fails_at_one_answer_has_that_rollout_replaced(cluster):
    with Grader() as grader:
        cluster.start(graded_at(grader.server_port))
        cluster.step(1)
        grader.answer = lambda body: 502 if body == grader.calls[4] else 200

        with pytest.warns(UserWarning, match="replace"):
            batch = cluster.batch(2)

    assert (rows_of(batch), batch.stats.replaced_rollouts) == ([2, 3], {"judge": 1})


def test_ones_own_judge_can_report_an_outage(cluster, tmp_path):
    (tmp_path / "down").touch()
    buffer = cluster.start(task(judge="own:when_up"))

    call = cluster.batch_later(1)
    until(lambda: "is unavailable: the cluster is down" in buffer.status().waiting_for)
    (tmp_path / "down").unlink()

    check_nothing_was_lost(cluster, call.result(), 1)


@pytest.mark.parametrize(("reward", "mean"), [(1, 0.6), (-1, -1)])
def test_an_evaluation_divides_by_all_of_its_rows(cluster, reward, mean):
    rows = [{"question": "One?", "data_source": source} for source in "aaab"]
    rows.append({"question": "Long? " * 50, "data_source": "a"})
    judge = {"name": "own:all_but_the_last", "options": {"reward": reward}}
    held_out = task("held-out", rows=rows, dataset={"max_prompt_tokens": 40}, judge=judge)
    buffer = cluster.start(eval_tasks=[held_out | {"pass_reward": reward}])

    result = buffer.evaluate()

    metrics = result.metrics
    assert (metrics.rows, metrics.missing_rows) == (5, {"failed": 1, "too_long": 1})
    assert (metrics.accuracy, metrics.pass_at_k, metrics.reward_mean) == (
        0.6,
        {1: 0.6, 2: 0.6},
        mean,
    )
    assert {name: own.accuracy for name, own in result.by_source.items()} == {"a": 0.75, "b": 0}


def test_a_weighted_sum_of_all_its_parts_passes(cluster):
    parts = {str(w): {"judge": "plugins:constant", "weight": w} for w in (0.7, 0.2, 0.1)}
    own = {"name": "plugins:constant", "options": {"value": 0.7 + 0.2 + 0.1}}
    weighted = {"name": "weighted", "options": {"parts": parts}}
    evaluated = [task("sum", rows=2, judge=weighted), task("own", rows=2, judge=own)]
    buffer = cluster.start(eval_tasks=evaluated)

    assert buffer.evaluate("sum").metrics.reward_mean == 1
    assert buffer.evaluate("own").metrics.accuracy == 1


def test_an_eval_task_takes_the_judge_that_training_uses_or_asks_for_one():
    def judge_of(*judges):
        tasks = [
            {"name": f"t{n}", "judge": one, "pass_reward": 0.5} for n, one in enumerate(judges)
        ]
        (own,) = Config(model="m", tasks=tasks, eval_tasks=[{"dataset": "-"}]).eval_tasks
        return own.judge.name, own.pass_reward

    assert judge_of("code") == judge_of("code", "code") == ("code", 0.5)
    for judges in ("code", "math"), ("none",), ("agent",):
        with pytest.raises(ValueError, match="give the eval task 'default' a judge"):
            judge_of(*judges)
