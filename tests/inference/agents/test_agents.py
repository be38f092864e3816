"""Agents: tools, environments and the user's own."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import rolloutd
from rolloutd.chat import Chat
from rolloutd.config.task import Dataset
from rolloutd.model.files import load_model_files
from rolloutd.plugins.calculator import calculator
from tests.support.cluster import task
from tests.support.loop import until
from tests.support.models import EOS, FIRST_WORD

SEVEN = FIRST_WORD + 7  # One id for " 7". The tokenizer would choose two.


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def with_agent(name, max_tokens=1000, **options):
    return task(
        group_size=1, sampling={"max_tokens": max_tokens}, agent={"name": name, "options": options}
    )


def tools(**options):
    return with_agent("tool", tools=["plugins:add", "plugins:echo", "calculator"], **options)


def events(cluster):
    return (cluster.folder / "events").read_text().splitlines()


def replace_node(cluster):
    """Ends the agents that are running. A pause would only hold their requests."""
    cluster.services.pop().stop()
    cluster.start_inference(cluster.simulator)


def one_rollout(cluster, step=1):
    cluster.check_tokens(batch := cluster.batch(step, size=1))
    return batch.groups[0].rollouts[0]


def replies(cluster, rollout):
    return cluster.model.decode(
        rollout.response_ids[rollout.response_mask == 0], special_tokens=True
    )


def test_a_tool_using_rollout_survives_an_interruption_in_each_turn_token_for_token(cluster):
    buffer = cluster.start(tools())
    turns = [SEVEN, call("add", a=3, b=4)], [SEVEN, call("add", a=7, b=1)], [SEVEN, " it is 8"]
    cluster.simulator.script(*turns)
    unbroken = one_rollout(cluster)
    assert "Adds two numbers" in cluster.model.decode(cluster.simulator.requests[0]["input_ids"])
    assert replies(cluster, unbroken) == "\ntool: 7\nassistant:\ntool: 8\nassistant:"
    sampled = unbroken.response_ids[unbroken.response_mask == 1]
    assert sampled.tolist() == [i for turn in cluster.simulator.turns for i in turn]
    assert unbroken.metadata == {"tool_calls": 2, "tool_errors": 0}
    buffer.start(fresh=True)

    cluster.simulator.faults(hold_all_at=3)
    waiting = cluster.threads.submit(one_rollout, cluster)
    for _ in turns:
        simulator = cluster.simulators[-1]
        simulator.until_held(1)
        cluster.services.pop().stop()  # Another node goes on, with the rest of this turn.
        (successor := cluster.add_simulator()).script(*turns)
        successor.faults(hold_next_at=[1000], hold_all_at=3)
        cluster.start_inference(successor)
    broken = waiting.result()

    for name in "response_ids", "logprobs", "response_mask", "response_model_steps":
        assert np.array_equal(getattr(broken, name), getattr(unbroken, name))
    assert (broken.metadata, broken.finish_reason) == (unbroken.metadata, "stop")
    assert (broken.answer, broken.messages) == (" 7 it is 8", unbroken.messages)
    assert events(cluster) == ["add 3 4", "add 7 1"] * 2, "no stored call is made again"
    assert successor.requests[0]["input_ids"].count(SEVEN) == 3, "sampled ids are not encoded again"


def test_a_stored_call_survives_a_checkpoint(cluster):
    buffer = cluster.start(tools())
    cluster.simulator.script([call("add", a=1, b=1)], ["two, I think"])
    cluster.simulator.faults(hold_next_at=[1000, 3])
    cluster.leave_request(1, 1)
    until(lambda: len(cluster.simulator.requests) >= 2)
    buffer.pause_produce()
    buffer.save("a")
    calls = events(cluster)

    cluster.simulator.faults()
    buffer.resume("a", replace=True)

    assert one_rollout(cluster).response.endswith("tool: 2\nassistant:two, I think")
    assert events(cluster) == calls == ["add 1 1"]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("written", "reply"),
    [
        (call("calculator", expression="1/0"), "Error: ZeroDivisionError"),
        (call("nothing"), "Error: no tool 'nothing'; use add, echo, calculator"),
        (call("add", a=1), "Error: TypeError"),
        ("<tool_call>{oops}</tool_call>", "Error: a call must be JSON"),
        (call("echo", text="x", wait_s=60), "Error: it did not finish within 0.2 s"),
        (call("echo", text="x", times=500), "x" * 80 + " [cut]\n"),
        (call("echo", text="a</s>").replace("/s", "\\/s"), "a< /s>\n"),
        ("<function=add><parameter=a>1</parameter><parameter=b>2</parameter></function>", "3\n"),
    ],
)
def test_what_a_tool_gives_is_bounded_and_goes_back_to_the_model(cluster, written, reply):
    cluster.start(tools(tool_timeout_s=0.2, max_reply_tokens=80))
    cluster.simulator.script([written], ["done"])

    assert replies(cluster, one_rollout(cluster)).startswith(f"\ntool: {reply}")


@pytest.mark.parametrize(
    ("bounds", "reason", "calls"),
    [({"max_turns": 3}, "max_turns", 2), ({"max_tokens": 80}, "length", 1)],
)
def test_a_model_that_never_stops_calling_runs_out(cluster, bounds, reason, calls):
    cluster.start(tools(**bounds))
    cluster.simulator.script([call("add", a=1, b=1)])

    rollout = one_rollout(cluster)

    assert (rollout.finish_reason, len(events(cluster))) == (reason, calls)
    assert (rollout.response_ids[-1], rollout.response_mask[-1]) == (EOS, 1)


def test_the_model_is_told_of_the_calls_past_the_limit(cluster):
    cluster.start(tools(max_tokens=2000))
    cluster.simulator.script([call("add", a=n, b=0) for n in range(10)], ["done"])

    rollout = one_rollout(cluster)

    refusal = "Error: this call was not run, as a turn may make only 8"
    assert replies(cluster, rollout).split("\ntool: ")[1:] == [
        *map(str, range(8)),
        refusal,
        f"{refusal}\nassistant:",
    ]
    assert (len(events(cluster)), rollout.metadata) == (8, {"tool_calls": 10, "tool_errors": 2})


def test_a_call_inside_reasoning_that_never_closes_is_not_run(cluster):
    cluster.start(tools())
    cluster.simulator.script([f"<think>I could write {call('add', a=1, b=1)}"], ["done"])

    assert one_rollout(cluster).metadata["tool_calls"] == 0


OWN = '''
from __future__ import annotations

import asyncio


def find(code: str | None = None, exact: bool = True, limit: int = 5) -> str:
    """Finds a place.

    Args:
        code: Its postcode.
        exact: Whether it must match.
        limit: How many to give.
    """
    return repr((code, exact, limit))


async def two_at_once(context):
    await asyncio.gather(context.generate(), context.generate(), return_exceptions=True)


async def replies_meanwhile(context):
    await context.generate()
    await asyncio.gather(context.generate(), context.reply("More"))


async def replies_twice(context):
    await context.generate()
    await context.reply("One")
    await context.reply("Two")
    await context.generate()


def counts(context):
    context.metadata["seen"] = [*context.metadata.get("seen", []), context.turn]
    return "Again" if context.turn < 3 else None
'''


@pytest.fixture
def own(cluster):
    (cluster.folder / "own.py").write_text(OWN)


@pytest.mark.usefixtures("own")
def test_a_tool_gets_the_types_of_its_annotations(cluster):
    written = {
        "code=10115": "('10115', True, 5)",
        "exact=False": "(None, False, 5)",
        "code=None limit=None": "(None, True, 5)",
        "limit=": "(None, True, 5)",
        "limit=many": 'Error: TypeError: limit must be of type integer, not "many"',
    }
    tags = (
        "".join("<parameter={}>{}</parameter>".format(*pair.split("=")) for pair in text.split())
        for text in written
    )
    cluster.start(with_agent("tool", tools=["own:find"]))
    cluster.simulator.script([f"<function=find>{text}</function>" for text in tags], ["done"])

    assert [m["content"] for m in one_rollout(cluster).messages[2:-1]] == list(written.values())


@pytest.mark.usefixtures("own")
@pytest.mark.parametrize("agent", ["own:two_at_once", "own:replies_meanwhile"])
def test_an_agent_that_overlaps_its_turns_fails(cluster, agent):
    cluster.start(with_agent(agent), max_rejected_streak=1)

    with pytest.raises(rolloutd.Stalled, match="while a turn was being generated"):
        cluster.batch(1, size=1)


@pytest.mark.usefixtures("own")
def test_replies_in_a_row_have_no_empty_turn_between_them(cluster):
    cluster.start(with_agent("own:replies_twice"))
    cluster.simulator.script(["Hi"])

    assert replies(cluster, one_rollout(cluster)) == "\nuser: One\nuser: Two\nassistant:"


@pytest.mark.usefixtures("own")
def test_an_environments_metadata_survives_an_interruption(cluster):
    cluster.start(with_agent("multi_turn", environment="own:counts"))
    cluster.simulator.script(["Hello"])
    cluster.simulator.faults(hold_next_at=[1000, 1000, 2])
    waiting = cluster.threads.submit(one_rollout, cluster)
    cluster.simulator.until_held(1)

    replace_node(cluster)

    assert waiting.result().metadata == {"seen": [1, 2, 3]}


@pytest.mark.parametrize(
    "agent",
    ["game:play", {"name": "multi_turn", "options": {"environment": "game:environment"}}],
    ids=["own", "multi_turn"],
)
@pytest.mark.parametrize(
    ("max_tokens", "outcome"),
    [(3, ("length", 0)), (10, ("length", 0)), (1000, ("stop", 1))],
    ids=["out in a turn", "out in a reply", "won"],
)
def test_the_documented_way_to_record_a_reward_works(cluster, agent, max_tokens, outcome):
    page = (Path(__file__).parents[3] / "docs" / "agents.md").read_text()
    (cluster.folder / "game.py").write_text("\n".join(re.findall(r"(?s)```python\n(.*?)```", page)))
    rows = [{"question": "Guess my number.", "answer": "1"}] * 4
    sampling = {"max_tokens": max_tokens}
    cluster.start(task(rows=rows, agent=agent, judge="agent", sampling=sampling))
    cluster.simulator.script(["Nine"], ["1"])

    rollout = one_rollout(cluster)

    assert (rollout.finish_reason, rollout.reward) == outcome
    assert agent != "game:play" or rollout.metadata == {"reward": rollout.reward}


def test_an_environment_replies_to_each_turn(cluster):
    cluster.start(with_agent("multi_turn", environment="plugins:says_again", turns=3))
    cluster.simulator.script(["Hi"])

    assert (
        replies(cluster, one_rollout(cluster))
        == "\nuser: Again 1\nassistant:\nuser: Again 2\nassistant:"
    )


def test_an_agent_that_swallows_its_interruption_delivers_no_cut_off_answer(cluster):
    cluster.start(with_agent("plugins:swallows_everything"))
    cluster.simulator.faults(hold_next_at=[2])
    waiting = cluster.threads.submit(one_rollout, cluster)
    cluster.simulator.until_held(1)

    replace_node(cluster)

    assert (waiting.result().response_ids[-1], waiting.result().metadata) == (EOS, {})


@pytest.mark.filterwarnings("ignore:.*replace one that failed")
def test_an_agent_that_takes_other_steps_after_an_interruption_is_replaced(cluster, caplog):
    (cluster.folder / "busy").touch()
    cluster.start(with_agent("plugins:changes_its_mind"), max_rejected_streak=1)
    cluster.simulator.faults(hold_next_at=[1000, 1])
    waiting = cluster.batch_later(1, size=1)
    cluster.simulator.until_held(1)

    (cluster.folder / "busy").unlink()
    replace_node(cluster)

    assert waiting.result().stats.replaced_rollouts == {"agent": 1}
    assert "took other steps than before" in caplog.text


def test_the_tokens_between_turns_are_those_of_the_whole_conversation(model_dir):
    model = load_model_files(str(model_dir))
    model.tokenizer.chat_template = (  # Like Qwen3's, it rewrites turns and joins results.
        "{% for m in messages %}"
        "{% if m.role != 'tool' or messages[loop.index0 - 1].role != 'tool' %}"
        "<s>{{ m.role }}\n{% endif %}"
        "{{ m.content.split('</think>')[-1] }}"
        "{% if m.role != 'tool' or loop.last %}</s>{{ '\\n' }}{% else %}|{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant{{ tail }}{% endif %}"
    )
    chat = Chat(model, Dataset(chat_template_kwargs={"tail": "!"}))
    results = [{"role": "tool", "content": "1"}, {"role": "tool", "content": "2"}]
    so_far = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "</think>On it"}]

    between = [
        model.decode(chat.reply_ids(so_far, results, last), special_tokens=True)
        for last in (EOS, SEVEN)
    ]

    assert between == ["\n<s>tool\n1|2</s>\n<s>assistant!", "</s>\n<s>tool\n1|2</s>\n<s>assistant!"]


def test_the_calculator_does_arithmetic_and_nothing_else():
    assert [calculator(text) for text in ("12 * (3 + 4)", "2^10", "sqrt(2)**2")] == [
        "84",
        "1024",
        "2",
    ]
    for text in "__import__('os')", "().__class__", "9**9**9", "'a' * 9", "x":
        with pytest.raises(ValueError, match=r"not arithmetic|too large"):
            calculator(text)
