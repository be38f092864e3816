"""Which of a rollout's text each built-in judge scores, through the real services."""

import pytest
from aiohttp import test_utils, web

from tests.inference.agents.test_agents import call, one_rollout
from tests.plugins.test_judges import named
from tests.support.cluster import task

TOOLS = named("tool", tools=["plugins:echo", "calculator"])


def start(cluster, labels, judge, agent):
    rows = [{"question": "Q", "label": label} for label in labels]
    sampling = {"max_tokens": 1000}
    cluster.start(task(rows=rows, group_size=1, judge=judge, agent=agent, sampling=sampling))


def rewards(cluster, labels):
    groups = sorted(cluster.batch(1, size=len(labels)).groups, key=lambda group: group.row)
    return [group.rollouts[0].reward for group in groups]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("judge", "turns", "expected"),
    [
        ("math", [call("calculator", expression="6*7"), "I cannot tell."], {"42": 0}),
        ("math", [call("echo", text="\\boxed{17}"), "Answer: 99"], {"99": 1, "17": 0}),
        ("math", ["<think>Maybe \\boxed{6}. No.</think>Answer: 9"], {"9": 1, "6": 0}),
        ("exact", [call("echo", text="dusk"), "noon"], {"noon": 1, "dusk": 0}),
        ("exact", ["<think>dusk</think>\nnoon"], {"noon": 1, "dusk": 0}),
        ("choice", [call("echo", text="Answer: C"), "I cannot tell."], {"C": 0}),
        ("choice", ["<think>\\boxed{C}</think>Of the 4, the answer is (B)."], {"B": 1, "C": 0}),
    ],
)
def test_only_the_models_last_answer_counts(cluster, judge, turns, expected):
    start(cluster, expected, judge, TOOLS)
    cluster.simulator.script(*([turn] for turn in turns))

    assert rewards(cluster, expected) == list(expected.values())


@pytest.mark.parametrize("opened_by", ["the model", "the prompt"])
def test_reasoning_that_is_cut_off_is_no_answer(cluster, opened_by):
    rows = [{"label": "6", "prompt": "assistant:" + "<think>" * (opened_by == "the prompt")}]
    dataset, sampling = {"apply_chat_template": False}, {"max_tokens": 40}
    cluster.start(task(rows=rows, group_size=1, judge="math", dataset=dataset, sampling=sampling))
    # The script goes on from what the prompt holds of it.
    cluster.simulator.script(["<think>", "The die has 6 sides," + " so" * 50])

    rollout = one_rollout(cluster)

    assert "6 sides" in rollout.response
    assert ("<think>" in rollout.response) == (opened_by == "the model")
    assert (rollout.finish_reason, rollout.reward) == ("length", 0)


def test_regex_sees_the_reasoning_and_calls_of_every_turn_and_no_reply(cluster):
    patterns = {
        "form": "^<think>a</think><tool_call>.*</tool_call>\n<think>b</think>Done$",
        "tool": "42",
        "tool as label": r"(\d\d)",
        "template": "assistant:",
    }
    parts = {name: {"judge": named("regex", pattern=one)} for name, one in patterns.items()}
    start(cluster, ["42"], named("weighted", parts=parts), TOOLS)
    first = "<think>a</think>" + call("calculator", expression="6*7")
    cluster.simulator.script([first], ["<think>b</think>Done"])

    rollout = one_rollout(cluster)

    assert "tool: 42\nassistant:" in rollout.response
    assert rollout.reward_parts == dict.fromkeys(patterns, 0) | {"form": 1}


def test_an_environments_words_earn_nothing(cluster):
    parts = {"math": {"judge": "math"}, "regex": {"judge": named("regex", pattern=r"(\d)")}}
    agent = named("multi_turn", environment="plugins:says_again", turns=2)
    start(cluster, ["1"], named("weighted", parts=parts), agent)
    cluster.simulator.script(["I give up"])

    rollout = one_rollout(cluster)

    assert ("Again 1" in rollout.response, rollout.reward) == (True, 0)


def test_a_reward_server_gets_the_answer_apart_from_the_conversation(cluster):
    async def reward(request):
        body = await request.json()
        roles = [message["role"] for message in body["conversation"]]
        return web.json_response({"reward": 1, "answer": body["answer"], "roles": roles})

    app = web.Application()
    app.router.add_post("/", reward)
    server, serving = cluster.loop.enter(cluster.loop.call(lambda: test_utils.TestServer(app)))
    start(cluster, ["42"], named("http", url=str(server.make_url("/"))), TOOLS)
    cluster.simulator.script([call("calculator", expression="6*7")], ["<think>Hm</think>No idea"])

    assert one_rollout(cluster).metadata["judge"] == {
        "answer": "No idea",
        "roles": ["user", "assistant", "tool", "assistant"],
    }
    serving.stop()
