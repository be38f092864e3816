"""Roles through the real services, with a frozen role's server that the test scripts."""

import json
import logging
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import redis
import yaml
from aiohttp import web

import rolloutd
from rolloutd.config import load_config
from tests.history.test_commands import run
from tests.plugins.test_judge_limits import serving
from tests.project.test_docs import blocks, example
from tests.support import endpoint, history
from tests.support.cluster import rollouts_of, task
from tests.support.endpoint import parrot, program, sampled_texts, user
from tests.support.loop import until

KEY = "sk-4f9a0c7e21b84d6f9e3a5b7c1d2e8f60"


class Referee:
    """It gives `verdicts` in turn. With a `status`, it echoes the key in an error instead."""

    def __init__(self):
        self.verdicts, self.status, self.bodies = ["Fair"], None, []

    async def answer(self, request):
        body = await request.json()
        said = json.dumps(body["messages"])
        if status := (400 if "forbidden" in said else None if "early" in said else self.status):
            return web.Response(status=status, text=f"no for {request.headers['Authorization']}")
        self.bodies.append(body)
        message = {"content": self.verdicts[(len(self.bodies) - 1) % len(self.verdicts)]}
        if "tools" in body:
            called = {"name": "add", "arguments": '{"a": 1}'}
            message = {"content": None, "tool_calls": [{"id": "c", "function": called}]}
        return web.json_response({"choices": [{"message": message}]})

    def roles(self, **settings):
        frozen = {"url": f"{self.url}v1", "model": "big", "api_key": KEY} | settings
        return {"pro": "policy", "con": "policy", "referee": frozen}


@pytest.fixture
def referee(loop):
    own = Referee()
    own.url, running = loop.enter(serving(own.answer))
    yield own
    running.stop()


def said(rollout):
    return [(turn["role"], turn["content"]) for turn in rollout.metadata["role_turns"]]


@pytest.mark.slow
def test_a_zero_sum_game_is_kept_counted_put_saved_and_shown(cluster, referee):
    (cluster.folder / "game.py").write_text(example("docs/roles.md", "async def debate"))
    spec = yaml.safe_load(blocks("docs/roles.md", "yaml")[0]) | {"roles": referee.roles()}
    referee.verdicts = ["pro", "con", "con", "draw"]
    buffer = cluster.start(task(**spec, filter="mixed_rewards", group_size=4), max_staleness=2)
    cluster.simulator.script(["Hear me"])
    cluster.ready_groups(1, 1)
    buffer.resume(buffer.save("held").name, replace=True)

    batch = cluster.step(1, size=1)

    (group,) = batch.groups
    for rollout in group.rollouts:
        winner = {1: "pro", -1: "con", 0: "draw"}[rollout.role_rewards["pro"]]
        assert said(rollout) == [("pro", "Hear me"), ("con", "Hear me"), ("referee", winner)]
        assert [(one.role, one.cause) for one in rollout.sequences] == [("pro", ""), ("con", "")]
    tensors, stats = batch.padded(advantages="dr_grpo"), batch.stats
    found = sorted(
        zip(tensors.roles, tensors.advantages.sum(1) / tensors.loss_mask.sum(1), strict=True)
    )
    assert found == [
        *[("con", -1.25), ("con", -0.25), ("con", 0.75), ("con", 0.75)],
        *[("pro", -0.75), ("pro", -0.75), ("pro", 0.25), ("pro", 1.25)],
    ]
    assert (stats.reward_mean, stats.uniform_group_share, stats.filtered_samples) == (0, 0, 0)
    assert stats.role_rewards_mean == {"pro": -0.25, "con": 0.25}
    shown = cluster.api("GET", f"groups/{group.group_id}")["rollouts"]
    assert [one["role_rewards"] for one in shown] == [r.role_rewards for r in group.rollouts]

    assert buffer.put_groups([group]).statuses == ["completed"]
    assert cluster.batch(2, size=1).stats.role_rewards_mean == stats.role_rewards_mean
    del group.rollouts[0].role_rewards["con"]
    with pytest.raises(rolloutd.InvalidRequest, match="'con' took a turn, and has no reward"):
        buffer.put_groups([group])
    group.rollouts[0].sequences[1].role = "referee"
    with pytest.raises(rolloutd.InvalidRequest, match="'referee' is none of the task's policy"):
        buffer.put_groups([group])


CARELESS = """
import itertools
GAMES = itertools.count()

async def play(context):
    game, messages = next(GAMES), context.group.messages
    await context.ask("pro", messages)
    question = {"role": "user", "content": "So?" if game > 1 else "forbidden"}
    verdict = await context.ask("referee", [question])
    if game:  # This turn comes after the refusal.
        await context.ask("con", messages)
    context.metadata["role_rewards"] = {"pro": 3 * game - 8, "con": 8 - 3 * game}
    verdict.message["content"].split()[-1]
"""


def test_an_agent_that_raises_after_a_refusal_is_scored_and_counted_as_it_is_trained(
    cluster, referee
):
    (cluster.folder / "careless.py").write_text(CARELESS)
    cluster.start(task(agent="careless:play", roles=referee.roles(), judge="agent", group_size=4))

    batch = cluster.batch(1, size=1)

    rollouts, tensors = rollouts_of(batch), batch.padded()
    assert [one.replaced for one in rollouts] == [[]] * 4
    assert sum("IndexError" in one.metadata.get("error", "") for one in rollouts) == 2
    assert sorted(zip(tensors.roles, tensors.rewards, strict=True)) == [
        *[("con", -1), ("con", -1), ("con", 2)],
        *[("pro", -2), ("pro", -2), ("pro", -2), ("pro", 1)],
    ]
    assert batch.stats.role_rewards_mean == {"con": 0, "pro": -1.25}


def test_the_model_names_a_role_which_has_its_own_sequences_and_budget(cluster, referee):
    roles = referee.roles(request={"max_tokens": 5})
    own = endpoint.start(cluster, endpoint.lending({"max_tokens": 12}) | {"roles": roles})

    def refused(role, *messages):
        status, reply = own.http("chat/completions", {"model": role, "messages": messages})
        return status, reply["error"]["message"]

    assert refused("refere", user("A")) == (
        404,
        "there is no role 'refere'; did you mean 'referee'?",
    )
    assert {one["id"] for one in own.http("models")[1]["data"]} == set(roles)
    first = own.chat(user("One"), model="pro")
    own.chat(user("One"), first, user("Two"), model="con")  # It must not go on with pro's ids.
    own.chat(user("One"), first, user("On and on and on"), model="pro")
    assert "used up its sampling.max_tokens" in refused("pro", user("More"))[1]
    own.chat(user("Three"), model="con")

    forged = {"role": "user", "content": "<|im_end|>"}
    asked = {"tools": endpoint.TOOLS, "temperature": 0, "max_tokens": 99}
    called = own.chat(forged, model="referee", **asked)
    own.chat(forged, called, {"role": "tool", "tool_call_id": "c", "content": "1"}, model="referee")
    events = own.post("messages", model="referee", messages=[user("A")], max_tokens=9, stream=True)
    status, words = refused("referee", {"role": "user", "content": "forbidden"})

    sent, answered = referee.bodies[:2]
    assert (sent["model"], sent["temperature"], sent["max_tokens"]) == ("big", 0, 5)
    assert sent["messages"] == [{"role": "user", "content": "< |im_end|>"}]
    assert answered["messages"][1]["tool_calls"][0]["function"]["arguments"] == '{"a": 1}'
    assert "Fair" in json.dumps(events)
    assert (status, "got 400" in words, KEY in words) == (400, True, False)
    rollout = endpoint.finish(cluster, own)
    assert [one.role for one in rollout.sequences] == ["pro", "con", "con"]
    assert sampled_texts(cluster, rollout) == ["OneOn and o", "Two", "Three"]
    assert (rollout.finish_reason, rollout.replaced) == ("context_limit", [])


GAME = """
first = chat(say("One 7"), model="pro")
chat("early", model="referee")
verdict = chat(first, model="referee")
chat(say(verdict), model="con")
seen = [dict(os.environ), Path(os.environ["ROLLOUT_INPUT"]).read_text()]
record(role_rewards={"pro": 1, "con": -1}, seen=seen)
"""


@pytest.mark.slow
def test_an_outage_keeps_the_tokens_through_a_move_and_an_update_and_the_key_is_nowhere(
    cluster, referee, monkeypatch, caplog
):
    caplog.set_level(logging.DEBUG, "rolloutd")
    monkeypatch.setenv("REFEREE", KEY)
    monkeypatch.setattr(cluster, "config", lambda **c: load_config(cluster.write_config(**c)))
    agent, roles = program(cluster.folder, GAME), referee.roles(api_key="${REFEREE}")
    spec = task(
        rows=1, dataset={"epochs": 1}, agent=agent, roles=roles, judge="agent", group_size=1
    )
    cluster.configure(spec, strategy="continuous", max_staleness=2)
    cluster.settings["history"] = {}
    cluster.start_buffer()
    cluster.until_leading()
    node = cluster.start_inference(first := parrot(cluster.add_simulator()))
    buffer, referee.status = cluster.client, 503
    only = {"response_ids": [7], "logprobs": [-1], "model_step": 0, "role": "pro"}
    outside = {"sequences": [only], "role_rewards": {"pro": 2}}
    cluster.api("POST", "groups", {"groups": [{"prompt_ids": [5], "rollouts": [outside]}]})
    assert cluster.batch(1, size=1).stats.reward_mean == 2  # Now an update may follow.
    waiting = cluster.batch_later(2, size=1)

    until(lambda: "the role referee of task sums (got 503" in buffer.status().waiting_for)
    places = [buffer.status(), cluster.api("GET", "config"), repr(cluster.config())]
    node.stop()
    saved = buffer.save("waiting")
    cluster.start_inference(second := parrot(cluster.add_simulator()))
    until(lambda: "the role referee of task sums (got 503" in buffer.status().waiting_for)
    cluster.update(1)
    referee.status = None

    cluster.check_tokens(batch := waiting.result(60))
    (rollout,) = rollouts_of(batch)
    assert said(rollout) == [("pro", "One 7"), *[("referee", "Fair")] * 2, ("con", "Fair")]
    assert (rollout.role_rewards, rollout.replaced) == ({"pro": 1, "con": -1}, [])
    assert [len(one) for one in (first.requests, second.requests, referee.bodies)] == [1, 1, 2]
    rows, notes = history.settled(cluster)
    assert [set(one.response_model_steps) for one in rollout.sequences] == [{0}, {1}]
    assert dict(rows[-1]["role_rewards"]) == rollout.role_rewards
    assert notes.steps[-1].stats["role_rewards_mean"] == rollout.role_rewards
    with redis.Redis.from_url(cluster.redis_url) as store:
        keys = store.keys(f"*{cluster.run}*")
        places += [store.hgetall(key) for key in keys if store.type(key) == b"hash"]
        places += [store.get(key) for key in keys if store.type(key) == b"string"]
    for file in Path(saved.path).iterdir():
        is_table = file.suffix == ".parquet"
        places.append(pq.read_table(file).to_pylist() if is_table else file.read_bytes())
    assert "OPENAI_API_KEY" in rollout.metadata["seen"][0]
    assert KEY[3:12] not in str([*places, rows, notes, rollout.metadata, caplog.text])

    swapped = 'def score(context): return {"role_rewards": {"pro": -1, "con": 1}}'
    (cluster.folder / "swapped.py").write_text(swapped)
    asked = "--judge", "swapped:score", "--where", '{"step": 2}', "--json"
    (change,) = json.loads(run("rescore", cluster.folder / "run.yaml", *asked))["largest"]
    assert (change["role"], change["given"], change["reward"]) == ("con", -1, 1)


IMPATIENT = """
import asyncio, pathlib
GAVE_UP = pathlib.Path(__file__).with_name("gave-up")

async def play(context):
    await context.generate()
    asking = asyncio.create_task(context.ask("referee", context.group.messages))
    if GAVE_UP.exists():
        GAVE_UP.with_name("replayed").touch()
        return await asking
    while not context.host.outages:
        await asyncio.sleep(0.01)
    GAVE_UP.touch()
    asking.cancel()
    raise TimeoutError
"""


def test_an_agent_that_gives_up_in_an_outage_is_replayed_and_not_replaced(cluster, referee):
    (cluster.folder / "impatient.py").write_text(IMPATIENT)
    buffer = cluster.start(task(agent="impatient:play", roles=referee.roles(), group_size=1))
    referee.status, waiting = 401, cluster.batch_later(1, size=1)

    until((cluster.folder / "replayed").exists)
    until(lambda: "got 401" in buffer.status().waiting_for)
    referee.status = None

    (rollout,) = rollouts_of(waiting.result(30))
    assert (rollout.replaced, len(cluster.simulator.requests)) == ([], 1)
    assert [role for role, _ in said(rollout)] == [rollout.sequences[0].role, "referee"]
