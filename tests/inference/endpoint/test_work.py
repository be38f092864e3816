"""A request costs the work of what is new in it, and little if it cannot fit. Work is counted."""

import sys
from collections import Counter

import pytest

from rolloutd.chat import Chat
from rolloutd.config.task import Dataset
from rolloutd.inference.jobs.reporter import Reporter
from rolloutd.inference.rollouts.builder import RolloutBuilder
from rolloutd.v1 import rollout_pb2 as pb
from rolloutd.v1 import worker_pb2
from tests.support.endpoint import TOOLS, call, causes, finish, lending, say, start, user

HUGE = "some words " * 100_000


@pytest.fixture
def work(model, monkeypatch):
    """The characters that are tokenized, and the messages that are rendered."""
    counts = Counter()

    def count(method, unit):
        def counted(self, given, *args, **options):
            counts[unit] += len(given)
            return real(self, given, *args, **options)

        real = getattr(type(model.tokenizer), method)
        monkeypatch.setattr(type(model.tokenizer), method, counted)

    count("encode", "characters")
    count("apply_chat_template", "messages")
    return counts


class Calls:
    """A profiler that counts the calls of functions in files whose paths hold one of `places`."""

    def __init__(self, *places):
        self._places, self.count = places, 0

    def __call__(self, frame, event, _):
        if event == "call" and any(place in frame.f_code.co_filename for place in self._places):
            self.count += 1


@pytest.fixture
def calls(cluster):
    """Of the endpoint's code, on the event loop."""
    cluster.loop.call(sys.setprofile, own := Calls("inference/endpoint/", "rollouts/recorder.py"))
    yield own
    cluster.loop.call(sys.setprofile, None)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "body",
    [
        {"messages": [{"role": "user", "content": HUGE}]},
        {"messages": [user("One"), {"role": "assistant", "content": "One"}, user(HUGE)]},
        {"messages": [user("One"), {"role": "assistant", "content": HUGE}]},
        {"messages": [user("One")], "tools": [{"name": "f", "input_schema": {"title": HUGE}}]},
    ],
    ids=["prompt", "reply", "prefill", "tools"],
)
def test_a_request_far_over_the_context_is_refused_before_it_is_tokenized(cluster, work, body):
    agent = start(cluster, simulator={"context_length": 4000})
    agent.chat(user("One"))

    status, reply = agent.http("messages", body)
    assert (status, reply["error"]["message"][:18]) == (400, "prompt is too long")
    assert work["characters"] < 50_000

    assert agent.post("messages/count_tokens", **body)["input_tokens"] > 0.99 * len(HUGE)
    assert work["characters"] < 100_000


def test_a_long_text_of_few_tokens_is_measured_and_then_tokenized_whole(model):
    chat, messages = Chat(model, Dataset()), [{"role": "user", "content": "<pad>" * 20_000}]
    ids = chat.prompt_ids(messages, ())

    assert chat.prompt_ids(messages, (), room=len(ids)) == ids


def test_a_flood_of_messages_is_refused_unread(cluster, calls):
    agent = start(cluster)

    status, reply = agent.http("chat/completions", {"messages": [user("")] * 40_000})

    assert (status, calls.count < 100) == (400, True)
    assert "over 32768 messages" in reply["error"]["message"]


@pytest.mark.sweep
@pytest.mark.parametrize("path", ["chat/completions", "messages", "responses"])
def test_a_late_turn_is_rendered_and_read_like_an_early_one(cluster, work, path):
    agent = start(cluster, lending({"max_tokens": 10_000}, max_turns=99))
    words, costs, read = say(call("add", a=1)), [], Calls("core/nesting.py", "chat/literals.py")
    messages = [{"role": "user", "content": words}]
    tools = [TOOLS[0] | TOOLS[0]["function"] | {"input_schema": {}}]

    for number in range(60):
        work.clear()
        read.count = 0
        cluster.loop.call(sys.setprofile, read if number in (12, 59) else None)
        reply = agent.post(
            path, **{"input" if path == "responses" else "messages": messages}, tools=tools
        )
        cluster.loop.call(sys.setprofile, None)
        messages += answering(path, reply, words)
        costs.append((work["messages"], work["characters"], read.count))

    assert costs[59] == costs[12]
    assert causes(finish(cluster, agent)) == [""]


def answering(path, reply, words):
    """The turn, and its one call's result."""
    if path == "responses":
        (item,) = reply["output"]
        return [item, {"type": "function_call_output", "call_id": item["call_id"], "output": words}]
    if path == "messages":
        result = {"type": "tool_result", "tool_use_id": reply["content"][0]["id"], "content": words}
        return [
            {"role": "assistant", "content": reply["content"]},
            {"role": "user", "content": [result]},
        ]
    turn = reply["choices"][0]["message"]
    return [turn, {"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": words}]


def test_ten_times_the_sequences_take_ten_times_the_calls(cluster, calls):
    agent, totals = start(cluster, lending(max_turns=100)), []

    for number in range(100):
        agent.chat({"role": "system", "content": "Be brief."}, user(str(number)))
        totals.append(calls.count)

    assert totals[99] < 11 * totals[9]


def test_a_report_does_not_go_over_the_sequences_that_have_not_changed():
    builder = RolloutBuilder(pb.Rollout(), [1, 2])
    for number in range(100):
        builder.sequences.append(builder.new_sequence([number]))
        builder.sequences[-1].add_sampled([3], [-1.0], 0)
    reporter = Reporter(worker_pb2.Assignment())
    reporter.add([builder])
    builder.sequences[-1].add_sampled([4], [-1.0], 0)

    written = []
    sys.setprofile(lambda f, event, _: event == "call" and written.append(f.f_code.co_name))
    try:
        reporter.add([builder])
    finally:
        sys.setprofile(None)

    assert (reporter.report.rollouts[0].summary.tokens, written.count("write") < 10) == (101, True)
