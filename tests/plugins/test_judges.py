"""The built-in judges, the user's own, and the processes that they run in."""

import asyncio
import shutil
from pathlib import Path

import psutil
import pytest
from aiohttp import test_utils, web

import rolloutd
from rolloutd.config import Config
from rolloutd.config.task import Judge
from rolloutd.plugins.judges.math import is_correct
from rolloutd.plugins.judges.registry import build_judge
from rolloutd.plugins.judges.results import BadResult
from rolloutd.plugins.pool import open_plugins
from rolloutd.v1 import rollout_pb2
from tests.support.cluster import rollouts_of, rows_of, task
from tests.support.loop import until


@pytest.mark.parametrize(
    ("response", "label", "correct"),
    [
        ("It is 73.", "073", True),
        ("1250", "1,250", True),
        ("1250", "1\N{NO-BREAK SPACE}250", True),
        ("That makes $1,250.00.", 1250, True),
        ("27", 27.0, True),
        ("149", "49", False),
        ("9 - 4 = 5", "5", True),
        ("pages 3-5", "5", True),
        ("so x = -5", "5", False),
        ("\\boxed{12}, after 3 steps", "12", True),
        ("\\boxed{\\frac{1}{2}}", "0.5", True),
        ("\\boxed{2\\sqrt{2}}", "\\sqrt{8}", True),
        ("\\boxed{x + 1}", "x + 2", False),
        ("#### 18\nThat took 2 steps.", "18", True),
        ("#### Step 1\nWe get 7", "7", True),
        ("**Answer:** 18 dollars\nSee step 2.", "18", True),
        ("Answer: $\\frac{3}{4}$", "3/4", True),
        ("\\boxed{12", "12", True),
        ("\\boxed{)(}", "12", False),
        ("I do not know.", "0", False),
        ("", "0", False),
    ],
)
def test_math_finds_and_compares_the_final_answer(response, label, correct):
    assert is_correct(response, label) is correct


@pytest.mark.parametrize("label", [None, "", {"value": 1}])
def test_a_label_that_math_cannot_use_is_an_error_and_not_a_zero(label):
    with pytest.raises(ValueError, match="label"):
        is_correct("1", label)


def test_math_judges_through_the_services(cluster):
    rows = [{"question": f"Q{n}", "answer": "#### 7"} for n in range(40)]
    cluster.start(task(rows=rows, group_size=8, judge="math"))

    rollouts = rollouts_of(cluster.batch(1, size=40))

    assert [r.reward for r in rollouts] == [float(r.response.endswith(" 7")) for r in rollouts]
    assert {r.reward for r in rollouts} == {0, 1}


@pytest.mark.sweep
@pytest.mark.parametrize("value", [float("nan"), "1", None, {"grade": 1}])
def test_a_result_that_is_no_finite_number_is_a_failure(cluster, value):
    judge = {"name": "plugins:constant", "options": {"value": value}}
    cluster.start(task(judge=judge), max_rejected_streak=1)

    with pytest.raises(rolloutd.Stalled, match="not a finite number"):
        cluster.batch(1, size=1)


def test_a_failed_judge_call_is_retried_without_generating_again(cluster):
    cluster.start(task(judge="plugins:fails_once"))

    assert [rollout.reward for rollout in rollouts_of(cluster.batch(1))] == [1] * 4
    assert len(cluster.simulator.requests) == 4


def score(judge, response="", label=None, tokens=1, data_source=""):
    rollout = rolloutd.Rollout(
        response=response, response_ids=[1] * tokens, logprobs=[0] * tokens, model_step=0
    )
    group = rolloutd.Group(prompt_ids=[1], rollouts=[rollout], label=label, data_source=data_source)
    return asyncio.run(build_judge(Judge.model_validate(judge), Path()).score(group))[0]


def named(name, **options):
    return {"name": name, "options": options}


@pytest.mark.parametrize(
    ("judge", "response", "label", "reward"),
    [
        (named("math", strict=True), "It is 7", 7, 0),
        (named("math", strict=True), "Answer: 7", [6, 7], 1),
        ("exact", " Paris\n", "Paris", 1),
        ("exact", "paris", "Paris", 0),
        (named("exact", ignore_case=True), "paris", ["Rome", "Paris"], 1),
        (named("regex", pattern="</think>"), "a</think>b", None, 1),
        (named("regex", pattern="<a>(.*?)</a>"), "<a>B</a> no, <a>C</a>", "C", 1),
        (named("regex", pattern="<a>(.*?)</a>"), "C", "C", 0),
        ("none", "", None, None),
    ],
)
def test_built_in_judges(judge, response, label, reward):
    assert score(judge, response, label).reward == reward


def test_a_weighted_sum_reports_its_parts_by_name():
    parts = {
        "right": {"judge": "math"},
        "form": {"judge": named("regex", pattern="####"), "weight": 0.25},
    }
    judge = named(
        "weighted", parts=parts, length_penalty={"weight": 0.5, "from_tokens": 10, "to_tokens": 30}
    )

    scores = [score(judge, "#### 7", 7, tokens) for tokens in (5, 20, 99)]

    assert [one.reward for one in scores] == [1.25, 1, 0.75]
    assert scores[1].parts == {"right": 1, "form": 1, "unpenalized": 1.25, "length_penalty": 0.25}


def test_mixed_rewards_looks_past_the_length_penalty(cluster):
    judge = named(
        "weighted", parts={"p": {"judge": "plugins:constant"}}, length_penalty={"to_tokens": 100}
    )
    cluster.start(task(judge=judge, filter="mixed_rewards"), max_rejected_streak=5)

    with pytest.raises(rolloutd.Stalled, match="0 kept"):
        cluster.batch(1)


def test_the_judge_can_be_chosen_by_data_source():
    judge = named("by_source", sources={"sums": "math", "words": "exact"})

    assert [
        score(judge, "So 7", "7", data_source=source).reward for source in ("sums", "words")
    ] == [1, 0]
    with pytest.raises(BadResult, match="no judge for the data_source 'code'"):
        score(judge, data_source="code")


@pytest.mark.parametrize(
    ("judge", "words"),
    [
        (named("math", strickt=True), "did you mean 'strict'"),
        (named("regex", pattern="("), "pattern: .*regular expression"),
        (named("weighted", parts={"a": {"judge": "maths"}}), "did you mean 'math'"),
        ("absent.py:f", "No such file"),
        ("json:absent", "has no attribute"),
    ],
)
def test_a_wrong_judge_is_explained(judge, words):
    with pytest.raises(ValueError, match=words):
        score(judge)


def test_a_verl_compute_score_works_unchanged(cluster):
    rows = [
        {
            "prompt": "Q",
            "data_source": "s",
            "reward_model": {"ground_truth": "g"},
            "extra_info": {"n": 3},
        }
    ]
    cluster.start(task(rows=rows, judge=named("plugins.py:compute_score", scale=2)))

    rollout = cluster.batch(1).groups[0].rollouts[0]

    assert (rollout.reward, rollout.reward_parts, rollout.metadata) == (
        6,
        {"acc": 1},
        {"judge": {"pred": "s g"}},
    )


def test_a_group_judge_sees_every_rollout_even_across_an_interruption(cluster):
    buffer = cluster.start(task(group_size=4, judge={"name": "plugins:ranks", "scope": "group"}))
    cluster.simulator.faults(hold_next_at=[1])
    call = cluster.batch_later(1, size=1)
    until(
        lambda: sum("finished" in r for g in cluster.records().values() for r in g["rollouts"]) == 3
    )
    buffer.pause_produce()
    buffer.continue_produce()

    rollouts = rollouts_of(call.result())

    lengths = sorted(len(rollout.response_ids) for rollout in rollouts)
    assert [r.reward for r in rollouts] == [lengths.index(len(r.response_ids)) for r in rollouts]
    assert len(cluster.simulator.requests) == 5


def test_a_group_judge_with_too_few_results_fails(cluster):
    cluster.start(
        task(judge=named("plugins:ranks", only=1) | {"scope": "group"}), max_rejected_streak=1
    )

    with pytest.raises(rolloutd.Stalled, match="not one result for each rollout"):
        cluster.batch(1, size=1)


def test_a_reward_server_gets_many_calls_at_once_and_its_errors_are_no_scores(cluster):
    seen, all_in = [], cluster.loop.call(asyncio.Event)

    async def reward(request):
        seen.append((request.headers["X-Key"], body := await request.json()))
        if body["label"] == "1":
            return web.Response(status=500, text="on fire")
        if len(seen) >= 16:
            all_in.set()
        await all_in.wait()
        return web.json_response({"score": len(body["response"])})

    app = web.Application()
    app.router.add_post("/", reward)
    server, serving = cluster.loop.enter(cluster.loop.call(lambda: test_utils.TestServer(app)))
    buffer = cluster.start(
        task(judge=named("http", url=f"{server.make_url('/')}?key=s3", headers={"X-Key": "k"}))
    )

    batch = cluster.batch(1, size=8)

    assert all(rollout.reward == len(rollout.response) for rollout in rollouts_of(batch))
    error = buffer.status().tasks["sums"].last_error
    assert ("got 500" in error, "s3" in error, 0 in rows_of(batch), seen[0][0]) == (
        True,
        False,
        False,
        "k",
    )
    serving.stop()


def pool_for(tmp_path, judge, timeout_s):
    shutil.copy(Path(__file__).parents[1] / "support" / "plugins.py", tmp_path)
    settings = {
        "model": "m",
        "tasks": [{"judge": judge}],
        "inference": {"judge_timeout_s": timeout_s},
    }
    return open_plugins(Config.model_validate(settings, context={"folder": tmp_path}))


def judge_row(pool, row, **fields):
    return pool.judge("default", rollout_pb2.Group(row=row, rollouts=[{}], **fields))


async def test_three_calls_that_never_return_are_killed_and_twenty_others_are_right(tmp_path):
    judge = named("plugins:misbehaves_on_row", **dict.fromkeys("012", "hang"))

    async with pool_for(tmp_path, judge, timeout_s=0.2) as pool:
        results = await asyncio.gather(
            *(judge_row(pool, row) for row in range(23)), return_exceptions=True
        )

    assert all("did not finish within 0.2 s" in str(result) for result in results[:3])
    assert [result[0].reward for result in results[3:]] == [1] * 20
    assert not any(map(psutil.pid_exists, map(int, (tmp_path / "pids").read_text().split())))


@pytest.mark.slow
async def test_time_in_the_queue_does_not_count_against_a_call(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "rolloutd.plugins.caller._PAUSES_S", (0,)
    )  # No second try may hide a timeout.

    async with pool_for(tmp_path, "plugins:slow", timeout_s=1) as pool:
        results = await asyncio.gather(*(judge_row(pool, row) for row in range(200)))

    assert [result[0].reward for result in results] == [1] * 200


async def test_math_verify_with_its_own_signal_timeouts_works_in_a_users_judge(tmp_path):
    (tmp_path / "own.py").write_text(
        "from math_verify import parse, verify\n"
        "def judge(context):\n"
        "    return verify(parse(context.group.label), parse('$2/4$'))\n"
    )

    async with pool_for(tmp_path, "own:judge", timeout_s=30) as pool:
        assert (await judge_row(pool, 0, label_json='"$0.5$"'))[0].reward == 1
