"""A long conversation is not rendered whole at each turn, and the next tokens stay the same."""

import random

import pytest

from rolloutd.chat import Chat, tool_call
from rolloutd.config.task import Dataset
from tests.support.templates import NAMES, model_with

QUESTION = {"role": "user", "content": "Well?"}
ANSWER = {"role": "assistant", "content": "Yes."}
EACH = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"


def round_of(number, calls):
    ids = [f"call{number:03}{place:02}" for place in range(calls)]
    turn = ANSWER | {"tool_calls": [tool_call(own, "look", {"a": 1}) for own in ids]}
    results = [{"role": "tool", "tool_call_id": own, "content": "Seen."} for own in ids]
    return [turn, *results] if calls else [ANSWER, QUESTION]


def gap(chat, model, earlier, replies):
    try:
        return model.decode(
            chat.reply_ids(earlier, replies, model.tokenizer.eos_token_id), special_tokens=True
        )
    except ValueError:
        return None


@pytest.mark.sweep
@pytest.mark.parametrize("name", NAMES)
def test_a_real_template_gives_the_same_gap_after_less_of_the_conversation(name):
    chat, draw = Chat(model := model_with(name), Dataset()), random.Random(name)

    for kinds, last in ([0], 0), ([0, 1, 2], 0), ([0, 1, 2], 2), ([1], 1):
        rounds = [round_of(number, draw.choice(kinds)) for number in range(12)]
        turn, *replies = round_of(12, last)
        whole = [QUESTION, *(message for one in rounds for message in one), turn]

        assert len(shorter := chat.abridged(whole)) < len(whole)
        assert gap(chat, model, shorter, replies) == gap(chat, model, whole, replies)


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("Round {{ messages | length }}:", "Round 43:"),
        ("{% for m in messages if '/no_think' in m.content %}Briefly:{% endfor %}", "Briefly:"),
    ],
)
def test_a_template_that_counts_or_looks_for_a_switch_still_finds_it(ending, expected):
    model = model_with("own", f"{EACH}{{% if add_generation_prompt %}}{ending}{{% endif %}}")
    whole = [QUESTION, ANSWER] * 21
    whole[20] = {"role": "user", "content": "Be quick /no_think"}
    chat = Chat(model, Dataset())

    assert gap(chat, model, chat.abridged(whole), [QUESTION]).endswith(expected)
