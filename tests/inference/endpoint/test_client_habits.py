"""What real agents send beyond plain messages reaches the model, and keeps to one sequence."""

import json

import pytest

from rolloutd.inference.engines.base import CHUNK_TOKENS
from tests.inference.endpoint.test_apis import ANTHROPIC_TOOLS, RESPONSES_TOOLS
from tests.support.endpoint import (
    ADD,
    TOOLS,
    call,
    causes,
    finish,
    lending,
    sampled_texts,
    say,
    start,
    user,
)
from tests.support.loop import until

SCHEMA = {"type": "object", "properties": {"postcode": {"type": "string"}}}
ASKING_FOR_JSON = {
    "chat/completions": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    },
    "messages": {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    "responses": {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}},
}
OFFERING = {"chat/completions": TOOLS, "messages": ANTHROPIC_TOOLS, "responses": RESPONSES_TOOLS}


def text(words):
    return {"type": "text", "text": words}


def assistant(content):
    return {"role": "assistant", "content": content}


def seen(cluster):
    """What the model was last given."""
    return cluster.model.decode(cluster.simulator.requests[-1]["input_ids"])


def ask(agent, path, *messages, **body):
    return agent.post(path, messages=messages, input=messages, **body)


def billing(number):
    return f"x-anthropic-billing-header: cc_version=2.1.150.539; cc_entrypoint=cli; cch={number}f;"


def budget(number):
    return f"<total_tokens>{15_000_000 - number} tokens left</total_tokens>"


@pytest.mark.sweep
@pytest.mark.parametrize(
    "system",
    [
        pytest.param(lambda n: [text(f"{billing(n)}\nBe brief.")], id="billing in a block"),
        pytest.param(lambda n: f"{billing(n)}\n\nBe brief.", id="billing in a string"),
        pytest.param(lambda n: f"{billing(n)}Be brief.", id="billing on the same line"),
        pytest.param(lambda n: f"Be brief.\n\n{budget(n)}", id="budget"),
        pytest.param(lambda n: [*map(text, ["Be brief.", *map(budget, range(n))])], id="budgets"),
    ],
)
def test_marks_that_change_leave_the_system_prompt_whole_and_in_one_sequence(cluster, system):
    agent, messages = start(cluster), []

    for number, words in enumerate(["One", "Two", "Three"]):
        agent.post("messages", system=system(number), messages=[*messages, user(words)])
        messages += [user(words), assistant(words)]

    assert seen(cluster).startswith(f"system: Be brief.\nuser: {say('One')}")
    assert sampled_texts(cluster, finish(cluster, agent)) == ["OneTwoThree"]


def test_a_budget_mark_goes_from_any_system_message_and_stays_in_a_users(cluster):
    agent = start(cluster)
    question = {"role": "user", "content": budget(0) + say("One")}

    agent.chat(question, {"role": "system", "content": budget(1)})
    agent.chat(question, assistant("One"), user("Two"), {"role": "system", "content": budget(2)})

    assert (budget(0) in seen(cluster), seen(cluster).count("tokens left")) == (True, 1)
    assert causes(finish(cluster, agent)) == [""]


@pytest.mark.parametrize("path", ASKING_FOR_JSON)
def test_the_schema_of_an_answer_is_in_the_prompt_and_the_answer_is_bare_json(cluster, path):
    agent, answer = start(cluster), '{"postcode": "10115"}'
    ask(agent, path, user("One"))

    later = user("One"), assistant("One"), user(f"```json\n{answer}\n```")
    reply = ask(agent, path, *later, **ASKING_FOR_JSON[path])
    assert json.dumps(SCHEMA) in seen(cluster)
    assert json.dumps(answer) in json.dumps(reply)

    ask(agent, path, *later, assistant(answer), user("Three"))
    assert causes(finish(cluster, agent)) == [""]


def test_a_schema_is_not_repeated_after_each_tool(cluster):
    agent, asked = start(cluster), {"tools": TOOLS, **ASKING_FOR_JSON["chat/completions"]}
    turn = agent.chat(question := user(call("add", a=1)), **asked)
    result = {"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": say("{}")}

    agent.chat(question, turn, result, **asked)

    assert seen(cluster).count(json.dumps(SCHEMA)) == 1


def test_a_choice_of_tools_is_in_the_prompt_and_may_change_within_a_sequence(cluster):
    agent = start(cluster)
    named = {"type": "function", "function": {"name": "add"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named]}}
    single = {"type": "auto", "disable_parallel_tool_use": True}
    cases = [
        ("chat/completions", {"tool_choice": named}, "you must call the tool add."),
        ("chat/completions", {"tool_choice": "required"}, "you must call a tool."),
        ("chat/completions", {"tool_choice": allowed}, "call no tool but add."),
        ("chat/completions", {"tool_choice": "none"}, "call no tool."),
        ("chat/completions", {"parallel_tool_calls": False}, "one tool call in your next turn."),
        ("messages", {"tool_choice": {"type": "tool", "name": "add"}}, "call the tool add."),
        ("messages", {"tool_choice": {"type": "any"}}, "you must call a tool."),
        ("messages", {"tool_choice": single}, "one tool call in your next turn."),
        ("responses", {"tool_choice": {"type": "function", "name": "add"}}, "call the tool add."),
        ("responses", {"tool_choice": "required"}, "you must call a tool."),
        ("responses", {"tool_choice": "auto"}, say("Yes")),
    ]

    for number, (path, wish, words) in enumerate(cases):
        earlier = [user("Yes"), assistant("Yes")] * number
        ask(agent, path, *earlier, user("Yes"), tools=OFFERING[path], **wish)
        assert seen(cluster).endswith(f"{words}\nassistant:")

    assert causes(finish(cluster, agent)) == [""]


def test_a_tool_that_the_model_cannot_be_given_is_refused(cluster):
    agent, hello = start(cluster), {"messages": [user("Hello")], "input": say("Hello")}
    clash = {"type": "namespace", "name": "a", "tools": [{"type": "function", "name": "b"}]}
    cases = [
        ("chat/completions", {"functions": [ADD]}, "send them as 'tools'"),
        ("chat/completions", {"tools": [{"type": "custom"}]}, "of type 'custom'"),
        ("chat/completions", {"tool_choice": "required"}, "offers no function"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "'bash_20250124'"),
        ("messages", {"tool_choice": {"type": "tool", "name": "sub"}}, "names 'sub'"),
        ("responses", {"tools": [{"type": "shell"}]}, "of type 'shell'"),
        ("responses", {"tools": [clash, {"type": "function", "name": "a__b"}]}, "as 'a__b'"),
        ("responses", {"prompt": {"id": "pmpt_1"}}, "$.prompt"),
        ("responses", {"input": [{"type": "item_reference", "id": "msg_1"}]}, "no item"),
    ]

    for path, body, words in cases:
        status, reply = agent.http(path, hello | body)
        assert (status, words in str(reply.get("error"))) == (400, True), reply

    agent.post("responses", tools=[{"type": "web_search"}], **hello)


def test_items_may_be_sent_back_as_references(cluster):
    agent, question = start(cluster), user(f"<think>Hm.</think>On it.{call('add', a=1)}")
    thought, words, called = ask(agent, "responses", question, tools=RESPONSES_TOOLS)["output"]
    references = {"type": "item_reference", "id": thought["id"]}, {"id": words["id"]}
    result = {"type": "function_call_output", "call_id": called["call_id"], "output": say("Done")}

    ask(agent, "responses", question, *references, called, result, tools=RESPONSES_TOOLS)

    rollout = finish(cluster, agent)
    assert (causes(rollout), rollout.answer) == ([""], "Done")


def test_tools_in_a_namespace_and_custom_tools_are_shown_and_called(cluster):
    agent = start(cluster)
    tools = [
        {
            "type": "namespace",
            "name": "mcp__sums",
            "description": "Sums.",
            "tools": RESPONSES_TOOLS,
        },
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "a: B"}},
    ]
    question = user(call("mcp__sums__add", a="1") + call("patch", input="+ line"))

    events = ask(agent, "responses", question, tools=tools, stream=True)
    assert all(words in seen(cluster) for words in ('"mcp__sums__add"', "Sums.", "a: B"))
    added, patched = events[-1]["response"]["output"]
    results = [
        {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": say("Done")}
        for item in (added, patched)
    ]
    ask(agent, "responses", question, added, patched, *results, tools=tools)

    assert [added[k] for k in ("namespace", "name", "arguments")] == [
        "mcp__sums",
        "add",
        '{"a": 1}',
    ]
    assert (patched["type"], patched["input"]) == ("custom_tool_call", "+ line")
    assert "response.custom_tool_call_input.done" in [event["type"] for event in events]
    assert causes(finish(cluster, agent)) == [""]


def test_documents_and_search_results_are_shown_and_a_pdf_is_refused(cluster):
    agent = start(cluster)
    plain = {"type": "text", "media_type": "text/plain", "data": "Its words."}
    blocks = [
        {"type": "document", "title": "A title", "context": "A note", "source": plain},
        {"type": "document", "source": {"type": "content", "content": [text("A chunk")]}},
        {"type": "search_result", "title": "Found", "source": "shelf", "content": [text("A hit")]},
    ]
    pdf = {"type": "document", "source": {"type": "base64", "data": "JVBERg=="}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [*blocks, pdf]}

    ask(agent, "messages", {"role": "user", "content": [result, *blocks]})
    status, reply = agent.http("messages", {"messages": [{"role": "user", "content": [pdf]}]})

    shown = "A title\nA note\nIts words.\nA chunk\nFound (shelf)\nA hit\n"
    assert f"tool: {shown}[only a document of text" in seen(cluster)
    assert f"user: {shown}" in seen(cluster)
    assert (status, "only a document of text" in reply["error"]["message"]) == (400, True)


def test_a_deferred_tool_is_shown_where_it_is_found_and_begins_no_sequence(cluster):
    agent, question = start(cluster), user(call("search"))
    tools = [{"name": "search", "input_schema": {}}]
    turn = ask(agent, "messages", question, tools=tools)["content"]
    found = [{"type": "tool_reference", "tool_name": "add"}, text(say(call("add", a="1")))]
    result = {"type": "tool_result", "tool_use_id": turn[0]["id"], "content": found}
    tools += [ANTHROPIC_TOOLS[0] | {"defer_loading": True}]

    later = question, assistant(turn), {"role": "user", "content": [result]}
    (called,) = ask(agent, "messages", *later, tools=tools)["content"]

    assert json.dumps(ADD["parameters"]) in seen(cluster).partition("tool: ")[2]
    assert (called["input"], causes(finish(cluster, agent))) == ({"a": 1}, [""])


def test_results_follow_the_order_of_their_calls_and_a_failure_is_named(cluster):
    agent, question = start(cluster), user(call("add", a=1) + call("add", a=2))
    one, two = turn = ask(agent, "messages", question, tools=ANTHROPIC_TOOLS)["content"]
    results = [
        {"type": "tool_result", "tool_use_id": two["id"], "content": "Second", "is_error": True},
        {"type": "tool_result", "tool_use_id": one["id"], "content": "First"},
    ]

    later = question, assistant(turn), {"role": "user", "content": results}
    ask(agent, "messages", *later, tools=ANTHROPIC_TOOLS)

    assert seen(cluster).endswith("tool: First\ntool: Error:\nSecond\nassistant:")


def test_n_gives_as_many_choices_as_the_rollout_has_room_for_and_a_retry_the_same(cluster):
    agent = start(cluster, lending(max_turns=5))

    first = ask(agent, "chat/completions", user("One"), n=3)
    retry = ask(
        agent, "chat/completions", user("One"), n=3, headers={"x-stainless-retry-count": "1"}
    )
    chunks = ask(agent, "chat/completions", user("Two"), n=3, stream=True)

    assert [choice["index"] for choice in first["choices"]] == [0, 1, 2]
    assert (retry["choices"], first["usage"]["completion_tokens"]) == (first["choices"], 12)
    streamed = [c for chunk in chunks for c in chunk["choices"] if c["delta"].get("content")]
    assert [(c["index"], c["delta"]["content"]) for c in streamed] == [(0, "Two"), (1, "Two")]
    rollout = finish(cluster, agent)
    assert sampled_texts(cluster, rollout) == ["One"] * 3 + ["Two"] * 2
    assert len({r["sampling_params"]["sampling_seed"] for r in cluster.simulator.requests}) == 5


def test_models_state_the_context_at_which_a_request_is_refused(cluster):
    agent = start(cluster, lending({"max_tokens": 50}), simulator={"context_length": 200})

    (model,) = agent.http("models")[1]["data"]
    refusal = agent.http("messages", {"messages": [user("x" * 200)]})[1]["error"]["message"]

    assert f"> {model['max_input_tokens']} maximum" in refusal
    assert (190 < model["max_input_tokens"] <= 200, model["max_tokens"]) == (True, 50)
    assert agent.http("models/any/name")[1] == model | {
        "id": "any/name",
        "display_name": "any/name",
    }


def test_more_stop_strings_than_the_engine_takes_still_end_a_turn(cluster):
    agent = start(cluster, lending({"stop": [f"task{n}" for n in range(32)], "max_tokens": 5000}))
    stop = [*(f"request{n}" for n in range(63)), "the"]
    cluster.simulator.faults(hold_all_at=2 * CHUNK_TOKENS)  # Only an abort ends the request.
    question = user("Hello there" + "." * 4 * CHUNK_TOKENS)

    asked = cluster.threads.submit(agent.chat, question, stop=stop)

    until(lambda: cluster.simulator.requests)
    assert [len(one["sampling_params"]["stop"]) for one in cluster.simulator.requests] == [32]
    assert asked.result()["content"] == "Hello "
    until(lambda: not cluster.simulator.state.open)
    assert sampled_texts(cluster, finish(cluster, agent)) == ["Hello the"]
