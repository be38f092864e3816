"""Which sequence a request goes into, what is trained on, and what survives."""

import json

import pytest

from tests.support.endpoint import (
    SEVEN,
    TOOLS,
    borrow,
    call,
    causes,
    finish,
    lending,
    parrot,
    sampled_texts,
    say,
    start,
    user,
)
from tests.support.loop import until

RETRY = {"x-stainless-retry-count": "1"}
THOUGHT = "<think>Hm.</think>"


def assistant(words):
    return {"role": "assistant", "content": words}


def result(turn, words):
    return {"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": say(words)}


def test_a_turn_in_the_clients_spelling_continues_from_the_sampled_ids(cluster):
    agent = start(cluster)
    question = user(f"{THOUGHT}Is it 7?{call('add', a=1, b=2)}")
    turn = agent.chat(question, tools=TOOLS)
    respelled = {"id": "mine", "function": {"name": "add", "arguments": '{"b":2,"a":1}'}}
    turn = assistant(f" {turn['content']}\n") | {"tool_calls": [respelled]}

    agent.chat(question, turn, result(turn, "Yes"), tools=TOOLS)

    rollout = finish(cluster, agent)
    assert sampled_texts(cluster, rollout) == [f"{THOUGHT}Is it 7?{call('add', a=1, b=2)}Yes"]
    assert SEVEN in cluster.simulator.requests[1]["input_ids"], "the turn is not encoded again"
    assert [m["role"] for m in rollout.messages[1:]] == ["user", "assistant", "tool", "assistant"]
    assert (rollout.answer, len(rollout.turns), rollout.finish_reason) == ("Yes", 2, "stop")


def test_the_ids_of_its_calls_vouch_for_a_turn_once_and_a_later_change_is_an_edit(cluster):
    agent = start(cluster)
    question = user(f"Well.{call('add', a=1)}")
    turn = agent.chat(question, tools=TOOLS)

    def with_arguments(**arguments):
        function = {"name": "add", "arguments": json.dumps(arguments)}
        return assistant(None) | {"tool_calls": [turn["tool_calls"][0] | {"function": function}]}

    tidied = [question, with_arguments(a=1, b=0), result(turn, "Two")]
    agent.chat(*tidied, tools=TOOLS)
    agent.chat(*tidied, assistant("Two"), user("Three"), tools=TOOLS)
    agent.chat(question, with_arguments(a=9), result(turn, "Four"), tools=TOOLS)

    rollout = finish(cluster, agent)
    assert causes(rollout) == ["", "rewritten_turn"]
    assert call("add", a=9) in cluster.model.decode(rollout.sequences[1].prompt_ids)


def test_what_differs_begins_a_sequence_with_its_cause_and_each_token_is_trained_on_once(
    cluster, caplog
):
    agent = start(cluster)
    so_far = [user("One 7"), assistant("One 7"), {"role": "user", "content": f"Long {say('Two')}"}]

    agent.chat(so_far[0])
    agent.chat(*so_far)
    agent.chat(*so_far[:2], user("Three"))
    agent.chat(so_far[0])
    agent.chat(user("Four"))
    agent.chat(*so_far[:2], {"role": "user", "content": "[cut]"}, assistant("Two"), user("Five"))
    agent.chat(*so_far, assistant("Too"), user("Six"))
    agent.chat(*so_far, assistant("Two"), user("Seven"), tools=TOOLS)
    agent.chat(*so_far, assistant("Two"), user("Eight"))

    rollout = finish(cluster, agent)
    assert list(zip(causes(rollout), sampled_texts(cluster, rollout), strict=True)) == [
        ("", "One 7TwoEight"),
        ("branch", "Three"),
        ("branch", "One 7"),
        ("new_conversation", "Four"),
        ("edited_history", "Five"),
        ("rewritten_turn", "Six"),
        ("changed_tools", "Seven"),
    ]
    assert SEVEN in rollout.sequences[1].prompt_ids, "a branch has the sampled ids too"
    assert "messages[3] changed from 'assistant: Two' to 'assistant: Too'" in caplog.text
    assert caplog.text.count("new sequence (branch)") == 1
    stats = cluster.waiting.result().stats
    assert (stats.turns_mean, stats.sequences_mean, stats.tool_time_mean_s > 0) == (9, 7, True)
    assert stats.new_sequences == {
        name: causes(rollout).count(name) for name in causes(rollout)[1:]
    }


def test_samples_of_one_prompt_have_their_own_seeds_and_each_is_continued(cluster):
    agent = start(cluster)
    cluster.simulator.faults(hold_all_at=1)
    asked = [cluster.threads.submit(agent.chat, user("Same")) for _ in range(3)]
    cluster.simulator.until_held(3)
    cluster.simulator.faults()

    for turn in [future.result() for future in asked]:
        agent.chat(user("Same"), turn, user("More"))

    assert sampled_texts(cluster, finish(cluster, agent)) == ["SameMore"] * 3
    assert len({r["sampling_params"]["sampling_seed"] for r in cluster.simulator.requests}) == 3


def test_dropped_reasoning_can_follow_the_template(cluster):
    agent = start(cluster, lending(dropped_reasoning="follow_template"))
    so_far = [user(f"{THOUGHT}One"), assistant("One"), user("Two")]

    agent.chat(so_far[0])
    agent.chat(*so_far)

    rollout = finish(cluster, agent)
    assert causes(rollout) == ["", "reasoning"]
    assert "assistant: One\n" in cluster.model.decode(rollout.sequences[1].prompt_ids)


def test_a_retry_joins_its_call_or_gets_its_reply(cluster):
    agent = start(cluster)
    keyed = {"Idempotency-Key": "k"}
    cluster.simulator.faults(hold_all_at=1)
    first = cluster.threads.submit(agent.chat, user("One"), headers=keyed)
    cluster.simulator.until_held(1)
    retries = [cluster.threads.submit(agent.chat, user("One"), headers=h) for h in (keyed, RETRY)]
    cluster.simulator.faults()

    turns = [future.result() for future in (first, *retries)]
    turns += [agent.chat(user("One"), headers=headers) for headers in (keyed, RETRY)]
    status, reply = agent.http("chat/completions", {"messages": [user("Other")]}, keyed)
    agent.chat(user("One"), turns[0], user("Two"), headers=RETRY)  # Its first try never came.

    assert turns == [assistant("One")] * 5
    assert (status, "another request" in reply["error"]["message"]) == (400, True)
    assert sampled_texts(cluster, finish(cluster, agent)) == ["OneTwo"]


def test_a_turn_that_nobody_was_given_is_not_trained_on(cluster):
    agent = start(cluster)
    agent.chat(user("One"))
    cluster.simulator.faults(hold_all_at=2)
    left = {"messages": [user("One"), assistant("One"), user("Left")]}
    with agent.sending("chat/completions", left):
        cluster.simulator.until_held(1)

    with agent.sending("chat/completions", {"messages": [user("Waiting")]}):
        cluster.simulator.until_held(2)
        rollout = finish(cluster, agent)

    assert (rollout.response, len(rollout.turns)) == ("One", 1)
    until(lambda: not cluster.simulator.state.open)


@pytest.mark.parametrize(
    ("spec", "reason", "trained"),
    [
        (lending({"max_tokens": 6}), "length", "OneTw"),
        (lending(max_turns=2), "max_turns", "OneTwo"),
    ],
)
def test_past_its_budget_a_rollout_gets_the_error_that_clients_know(cluster, spec, reason, trained):
    agent = start(cluster, spec)
    agent.chat(user("One"))
    agent.chat(user("One"), assistant("One"), user("Two"))
    asked = {"messages": [user("Three")], "input": "Three", "stream": True}

    openai, anthropic = (agent.http(path, asked) for path in ("responses", "messages"))

    assert (openai[0], openai[1]["error"]["code"]) == (400, "context_length_exceeded")
    assert anthropic[1]["error"]["message"].startswith("prompt is too long: ")
    rollout = finish(cluster, agent)
    assert (rollout.finish_reason, sampled_texts(cluster, rollout)) == (reason, [trained])


def test_parallel_calls_share_the_budget(cluster):
    agent = start(cluster, lending({"max_tokens": 30}))
    cluster.simulator.faults(hold_all_at=0)
    bodies = [{"messages": [user(letter * 25)]} for letter in "abc"]
    asked = [cluster.threads.submit(agent.http, "messages", body) for body in bodies]
    cluster.simulator.until_held(3)
    cluster.simulator.faults()

    replies = [future.result()[1] for future in asked]

    given = sum(reply["usage"]["output_tokens"] for reply in replies if "usage" in reply)
    assert given == sum(s.response_mask.sum() for s in finish(cluster, agent).sequences) == 30


def test_an_agent_can_compact_when_the_context_is_full(cluster):
    agent = start(cluster, simulator={"context_length": 200})
    agent.chat(user("One"))
    long = [user("One"), assistant("One"), {"role": "user", "content": "x" * 200}]

    status, reply = agent.http("chat/completions", {"messages": long})
    agent.chat(*long[:2], user("Two"))

    assert (status, "maximum context length" in reply["error"]["message"]) == (400, True)
    rollout = finish(cluster, agent)
    assert (rollout.finish_reason, sampled_texts(cluster, rollout)) == ("stop", ["OneTwo"])


@pytest.mark.parametrize("strategy", ["async", "continuous"])
def test_parallel_calls_go_on_under_new_weights(cluster, strategy):
    production = {"max_staleness": 2, "over_sample_threshold": 1, "max_buffered_batches": 2}
    agents = [start(cluster, strategy=strategy, **production), borrow()]
    cluster.simulator.faults(hold_all_at=3)
    asked = [cluster.threads.submit(agents[1].chat, user(words)) for words in ("Father", "Mother")]
    cluster.simulator.until_held(2)
    cluster.simulator.state.faults.hold_all_at = None  # Those that are held stay so.
    agents[0].chat(user("One"))
    finish(cluster, agents[0])

    cluster.update(1)
    cluster.waiting = cluster.batch_later(2, size=1)

    assert [future.result()["content"] for future in asked] == ["Father", "Mother"]
    for sequence in finish(cluster, agents[1]).sequences:
        assert sequence.response_model_steps.tolist() == [0, 0, 0, 1, 1, 1, 1]


def test_another_node_replays_what_is_asked_again_and_discards_the_rest(cluster):
    agent = start(cluster)
    question = user(call("add", a=1))
    agent.chat(user("Not asked again"))
    so_far = [question, turn := agent.chat(question, tools=TOOLS), result(turn, "Two")]
    agent.chat(*so_far, tools=TOOLS)
    agent.chat(*so_far, assistant("Two"), user("Asked otherwise"), tools=TOOLS)
    cluster.simulator.faults(hold_all_at=3)
    cut = cluster.threads.submit(agent.http, "messages", {"messages": [user("Half done")]})
    cluster.simulator.until_held(1)

    cluster.services.pop().stop()
    cluster.start_inference(successor := parrot(cluster.add_simulator()))
    agent = borrow()
    assert agent.chat(question, tools=TOOLS) == turn
    agent.chat(*so_far, tools=TOOLS)
    assert successor.requests == []
    agent.chat(user("Half done"))
    agent.chat(*so_far, assistant("Two"), user("Three"), tools=TOOLS)

    rollout = finish(cluster, agent)
    assert (cut.result()[0], cluster.waiting.result().stats.discarded_tokens > 0) == (503, True)
    assert cluster.model.decode(successor.requests[0]["input_ids"]).endswith("assistant:Hal")
    assert sampled_texts(cluster, rollout) == [f"{call('add', a=1)}TwoThree", "Half done"]
    assert (causes(rollout), len(rollout.turns)) == (["", "new_conversation"], 4)


def test_an_agent_can_use_generate_and_the_endpoint(cluster):
    (cluster.folder / "own.py").write_text(
        "from tests.support.endpoint import lend\n"
        "async def both(context):\n"
        "    await context.generate()\n"
        "    await lend(context)\n"
        f"    await context.reply('{say('Three')}')\n"
        "    await context.generate()\n"
    )
    agent = start(cluster, lending() | {"agent": "own:both", "rows": [{"prompt": say("One")}]})

    agent.chat(user("Two"))

    rollout = finish(cluster, agent)
    assert (sampled_texts(cluster, rollout), rollout.answer) == (["OneThree", "Two"], "Three")
