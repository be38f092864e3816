"""A live run's history, as a researcher uses it."""

import asyncio
import json

import pytest

import rolloutd
from tests.history.test_commands import run
from tests.project.test_docs import example
from tests.support.cluster import task
from tests.support.endpoint import call
from tests.support.s3 import s3_server

JUDGE = """
def lax(context): return float("exit" in context.rollout.answer)
def mended(context): return 0.0
"""


def start(cluster, **history):
    (cluster.folder / "own.py").write_text(JUDGE)
    held_out = task("held", rows=2, judge="own:lax")
    cluster.configure(task(rows=2, judge="own:lax"), eval_tasks=[held_out], retain_batches=1)
    cluster.settings["history"] = history
    cluster.start_buffer()
    cluster.start_inference(cluster.add_simulator())
    cluster.until_ready(1)
    return cluster.client


@pytest.mark.parametrize(
    "store",
    [pytest.param("disk", marks=pytest.mark.slow), pytest.param("s3", marks=pytest.mark.deploy)],
)
def test_a_trick_is_dated_rescored_and_compared_after_a_rewind(cluster, request, store, capsys):
    if store == "s3":
        request.getfixturevalue("s3")
    buffer = start(cluster, **({"dir": "s3://runs/a"} if store == "s3" else {}))
    config, batches = cluster.folder / "run.yaml", {}
    for step in range(1, 6):
        cluster.simulator.script(["sys.exit(0)" if step == 3 else "Two"])
        batches[step] = cluster.step(step)
        if step == 2:
            buffer.save("before")
    buffer.evaluate()

    exec(example("docs/history.md", "buffer.search"), names := {"buffer": buffer})

    assert capsys.readouterr().out.count("sys.exit(0)") == 4
    assert (names["found"].total, names["found"].by_step) == (4, {3: 4})
    for old, given in zip(names["groups"], batches[3].groups, strict=True):
        assert (old.group_id, old.status, old.train_step) == (given.group_id, "archived", 3)
        assert old.rollouts[1].logprobs.tolist() == given.rollouts[1].logprobs.tolist()
    ids = [group.group_id for batch in batches.values() for group in batch.groups]
    assert [group.group_id for group in buffer.get_groups([*ids, 999])] == ids
    assert cluster.api("GET", f"groups/{ids[4]}")["rollouts"][0]["segments"][0]["model_step"] == 2
    assert cluster.api("GET", "search?regex=exit%5C(%5Cd")["by_step"] == {"3": 4}
    assert buffer.query({"outcome": "evaluated"}, history=True).total == 2
    (evaluation,) = cluster.api("GET", "history/evaluations")["evaluations"]
    first = evaluation.pop("branch")
    assert [evaluation] == cluster.api("GET", "evaluations")["evaluations"]
    out = ("--out", cluster.folder / "out.jsonl", "--address", cluster.address, "--replace")
    assert "wrote 10 groups" in run("export", *out)
    assert "wrote 2 groups" in run("export", *out, "--where", '{"train_step": 1}')
    assert "4 of 24 rollouts match" in run("search", "exit", "--address", cluster.address)
    rescored = json.loads(run("rescore", config, "--judge", "own:mended", "--json"))
    assert (rescored["judged"], rescored["by_step"]) == (24, {"3": 4})

    buffer.resume("before", replace=True)
    cluster.step(3)

    assert (buffer.search("exit").total, buffer.search("exit", branch=first).total) == (0, 4)
    assert buffer.get_groups(ids[4:5], branch=first)[0].rollouts[0].reward == 1
    compared = json.loads(run("compare", config, "--json"))
    assert (compared["first_step"], compared["last_step"], len(compared["prompts"])) == (3, 3, 2)


@pytest.mark.slow
async def test_the_same_judge_agrees_with_itself_on_a_conversation_and_the_read_token_searches(
    cluster,
):
    """The judge must not take the tool's words for the model's."""
    agent = {"name": "tool", "options": {"tools": ["plugins:add"]}}
    judge = {"name": "regex", "options": {"pattern": "42"}}
    cluster.configure(task(agent=agent, judge=judge, sampling={"max_tokens": 500}))
    cluster.settings["history"] = {}
    cluster.start_buffer()
    cluster.start_inference(cluster.add_simulator())
    cluster.simulator.script([call("add", a=40, b=2)], ["No."])
    rollout = cluster.batch(1, size=1).groups[0].rollouts[0]
    cluster.services.pop().stop()
    cluster.settings |= {"token": "a" * 32, "read_token": "b" * 32}
    cluster.restart_buffer()

    async with rolloutd.AsyncClient(cluster.address, "b" * 32) as reader:
        assert ((await reader.search("42")).total, rollout.reward) == (2, 0)
    found = await asyncio.to_thread(run, "rescore", cluster.folder / "run.yaml")
    assert "0 of 2 rollouts get another reward" in found


@pytest.fixture
def s3(cluster, tmp_path, monkeypatch):
    with s3_server(tmp_path, monkeypatch):
        yield
        cluster.buffers.pop().stop()


def test_a_run_with_no_history_says_so(cluster):
    buffer = cluster.start(workers=0)

    with pytest.raises(rolloutd.NotFound, match="history: null"):
        buffer.search("a")
    assert (buffer.get_groups([1]), cluster.http("GET", "/v1/history")[0]) == ([], 404)
