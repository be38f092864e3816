"""Real chat templates: the tokens between turns are the template's own, or start-up refuses."""

import json
import logging
import re
from contextlib import suppress
from itertools import takewhile

import pytest
from jinja2 import TemplateError
from trl.chat_template_utils import add_response_schema

from rolloutd.chat import Chat
from rolloutd.config import Config
from rolloutd.config.task import Dataset, Task
from rolloutd.errors import SetupError
from rolloutd.inference.agents.conversation import Conversation
from rolloutd.inference.agents.registry import load_agent
from rolloutd.inference.service import load_agents
from tests.support.cluster import task
from tests.support.templates import NAMES, encode, model_with

TOOL_AGENT = {"name": "tool", "options": {"tools": ["calculator"]}}
MULTI_TURN = {"name": "multi_turn", "options": {"environment": "json:dumps"}}
QUESTION = {"role": "user", "content": "What is it?"}

NO_TEXT = "idefics2|idefics3|llava_next|smolvlm"  # They take content only as a list of parts.
REFUSED_TOOLS = {
    "cohere|gemma|gemma3|mistral|mistral_v2|mistral_v3": "the chat template refuses it",
    r"cohere2|olmo3_think.*|phi3|phi3_5|phi4": "the chat template leaves out a tool message",
    NO_TEXT: "the model cannot be shown its tools",
}

# The scope runs one template's tests together, while transformers still has it compiled.
each_template = pytest.mark.parametrize("name", NAMES, scope="module")


def is_one_of(names, name):
    return re.fullmatch(names, name.removesuffix("_training"))


def call_of(call_id, arguments):
    function = {"name": "calculator", "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function}


def reply_to(call_id):
    content = f"Result {call_id[-1]}"
    return {"role": "tool", "name": "calculator", "tool_call_id": call_id, "content": content}


class Dialogue:
    """Plays the model: it writes each turn as the template would have."""

    def __init__(self, model, agent):
        self.model = model
        config = Config(model="m", tasks=[Task(agent=agent)])
        self.format = load_agent(config.tasks[0], model, config).chat_format
        self.prompt = self.format.chat.prompt_ids([QUESTION], self.format.tools)
        self.conversation = Conversation(self.format, json.dumps([QUESTION]), self.prompt)
        self.messages, self.ids = [QUESTION], []

    def render(self, *more):
        render, tools = self.model.tokenizer.apply_chat_template, list(self.format.tools) or None
        messages = [*self.messages, *more]
        return render(messages, tools=tools, add_generation_prompt=True, tokenize=False)

    def calls(self, sums):
        """The message in which this template shows these calls, or None if it can show only one."""
        for form in dict, json.dumps:
            calls = [call_of(call_id, form({"expression": text})) for call_id, text in sums.items()]
            message = {"role": "assistant", "content": "", "tool_calls": calls}
            # DeepSeek V3 takes arguments only as text, and Llama 3 refuses two calls.
            with suppress(TypeError, TemplateError):
                if all(text in self.render(message) for text in sums.values()):
                    return message
        if len(sums) > 1:
            return None
        (text,) = sums.values()
        if "<|tool_call_start|>" in self.model.tokenizer.get_vocab():
            written = f'<|tool_call_start|>[calculator(expression="{text}")]<|tool_call_end|>'
        else:
            call = {"name": "calculator", "arguments": {"expression": text}}
            written = f"<tool_call>{json.dumps(call)}</tool_call>"
        return {"role": "assistant", "content": written}

    def exchange(self, turn, words, *replies):
        """Gives the turn as it was read, once the tokens after it prove to be the template's."""
        earlier = self.messages[-1]["content"]
        opening = self.render().rpartition(earlier)[2]
        before, _, after = self.render(turn, *replies).rpartition(earlier)[2].partition(words)
        if "<|turn>model" not in opening:  # Diffusion Gemma adds this header only in hindsight.
            before = before.replace("<|turn>model\n", "")
        opening = encode(self.model, opening)
        head, tail = encode(self.model, before + words), encode(self.model, after)
        shared = sum(takewhile(bool, map(int.__eq__, opening, head)))
        written = head[shared:]
        if self.model.decode(opening[shared:]).strip().endswith("<think>"):
            written = encode(self.model, "Hm.</think>") + written
        closing = self.model.eos_ids | {self.model.tokenizer.get_vocab().get("<|end|>")}
        end = 1 + next(place for place, token in enumerate(tail) if token in closing)
        written += tail[:end]
        if written[-1] not in self.model.eos_ids:  # gpt-oss samples <|return|> for <|end|>.
            written[-1] = self.model.tokenizer.eos_token_id

        start, self.ids = len(self.ids), self.ids + written
        message = self.conversation.add_turn(self.ids, start, len(self.ids))
        self.conversation.add_replies(replies, 100)
        between = self.conversation.reply_ids(self.ids[-1])

        text = self.model.decode(between, special_tokens=True)
        assert text == self.model.decode(tail[end:], special_tokens=True)
        assert all(reply["content"] in text for reply in replies)
        self.messages, self.ids = [*self.messages, turn, *replies], self.ids + between
        return message


def calls_and_an_answer(model):
    dialogue = Dialogue(model, TOOL_AGENT)
    assert "Evaluates arithmetic" in model.decode(dialogue.prompt)
    turns = {"call00001": "617 * 2"}, {"call00002": "81 - 72"}
    for sums in *turns, {"call00003": "555 + 1", "call00004": "777 / 7"}:
        if turn := dialogue.calls(sums):
            read = dialogue.exchange(turn, [*sums.values()][-1], *map(reply_to, sums))
            assert read["tool_calls"] == [call_of(i, {"expression": sums[i]}) for i in sums]
            assert read["content"] == ""
    an_answer(dialogue)


def an_answer(dialogue):
    answer = {"role": "assistant", "content": "It is nine."}
    read = dialogue.exchange(answer, answer["content"], {"role": "user", "content": "Sure?"})
    assert (read["content"].strip(), read.get("tool_calls")) == ("It is nine.", None)


@pytest.mark.sweep
@each_template
def test_a_template_goes_through_calls_and_replies_or_is_refused(name):
    model = model_with(name)
    reason = next((why for names, why in REFUSED_TOOLS.items() if is_one_of(names, name)), None)
    if reason:
        with pytest.raises(ValueError, match=reason):
            Dialogue(model, TOOL_AGENT)
        return

    calls_and_an_answer(model)
    with suppress(ValueError):  # TRL has a response template for most, but not for all.
        add_response_schema(model.tokenizer)
    if model.tokenizer.response_template:
        calls_and_an_answer(model)


@pytest.mark.sweep
@each_template
def test_a_template_goes_through_a_users_reply_or_is_refused(name):
    if is_one_of(NO_TEXT, name):
        with pytest.raises(ValueError, match="the model cannot be shown a reply"):
            Dialogue(model_with(name), MULTI_TURN)
    else:
        an_answer(Dialogue(model_with(name), MULTI_TURN))


@pytest.mark.parametrize(
    ("name", "written", "between"),
    [
        ("qwen2_5", "<tool_call>CALL</tool_call>", "<|im_end|>\n<|im_start|>user\n<tool_response>"),
        ("smollm2", "<tool_call>CALL</tool_call>", "<|im_end|>\n<|im_start|>tool\nResult 1"),
        ("llama3_1", "<|python_tag|>CALL<|eom_id|>", "<|start_header_id|>ipython"),
        ("glm4_7", "<tool_call>calculator</tool_call>", "<|observation|><tool_response>Result 1"),
        ("gemma4", "<|tool_call>call:calculator{}<tool_call|>", "<|tool_response>response:calc"),
    ],
)
def test_a_turn_that_ends_on_another_token_is_closed_once(name, written, between):
    dialogue = Dialogue(model := model_with(name), TOOL_AGENT)
    ids = encode(model, "</think>" + written.replace("CALL", '{"name": "calculator"}'))

    dialogue.conversation.add_turn(ids, 0, len(ids))
    dialogue.conversation.add_replies([reply_to("call00001")], 100)

    text = model.decode(dialogue.conversation.reply_ids(ids[-1]), special_tokens=True)
    assert text.startswith(between)


def test_a_prompt_of_ids_needs_no_messages_for_a_reply():
    chat = Chat(model := model_with("gemma3"), Dataset())
    turn, end = {"role": "assistant", "content": "4"}, encode(model, "<end_of_turn>")[0]

    text = model.decode(chat.reply_ids([turn, turn], [QUESTION], end), special_tokens=True)

    assert text == "\n<start_of_turn>user\nWhat is it?<end_of_turn>\n<start_of_turn>model\n"


def test_start_up_names_the_task_whose_template_would_drop_a_reply(cluster):
    cluster.configure(task("shop", agent=TOOL_AGENT))

    with pytest.raises(SetupError, match=r"task shop: the model cannot be shown a tool's reply: "):
        load_agents(cluster.config(), model_with("phi4"))


def test_calls_in_an_unknown_format_are_refused():
    template = (
        "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
        "RUN {{ c.function.name }} {{ c.function.arguments }}{% endfor %}<|im_end|>{% endfor %}"
    )

    with pytest.raises(ValueError, match="writes them in no known format"):
        Dialogue(model_with("own", template), TOOL_AGENT)


@pytest.mark.parametrize(("is_meant", "warnings"), [(False, 1), (True, 0)])
def test_a_model_with_no_template_gets_plain_text_with_a_warning(caplog, is_meant, warnings):
    model = model_with("qwen3")
    model.tokenizer.chat_template = None
    chat = Chat(model, Dataset(apply_chat_template=not is_meant))

    with caplog.at_level(logging.WARNING):
        prompts = [model.decode(chat.prompt_ids([QUESTION], ())) for _ in range(2)]

    assert prompts == [QUESTION["content"]] * 2
    assert caplog.text.count("has no chat template") == warnings
