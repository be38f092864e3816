"""What a sampled turn holds: content, reasoning and calls, as each family writes them."""

import json

import pytest
from trl.chat_template_utils import add_response_schema

from rolloutd.chat import Chat, TurnReader
from rolloutd.config.task import Dataset
from tests.support.templates import BAR, LOW, encode, model_with

PARAMETERS = {"properties": {"x": {"type": "string"}, "n": {"type": "integer"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "", "parameters": PARAMETERS}}
    for name in ("f", "clock")
]
ASKED = [{"role": "user", "content": "Go"}]
DSML = f"{BAR}DSML{BAR}"
BEGIN, SEP, END = (
    f"<{BAR}tool{LOW}{name}{BAR}>" for name in (f"call{LOW}begin", "sep", f"call{LOW}end")
)


def writing_calls(form):
    """A template that TRL lacks. In `form`, NAME and ARGUMENTS stand for those of the call."""
    call = form.replace("NAME", "{{ c.function.name }}")
    call = call.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}")
    return (
        "{{ tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        f"{{% for c in m.tool_calls or [] %}}{call}{{% endfor %}}<|im_end|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


KIMI = "<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>"
OWN_TEMPLATES = {
    "kimi": writing_calls(KIMI),
    "pythonic": writing_calls('[NAME(place="{{ c.function.arguments.place }}")]'),
    "smollm3": "Call with <tool_call>. " + writing_calls(""),
    "unknown": writing_calls("<run NAME>ARGUMENTS</run>"),
}


def read(model, text, messages=ASKED, **dataset):
    settings = Dataset(**dataset)
    prompt = Chat(model, settings).prompt_ids(messages, TOOLS)
    return TurnReader(model, settings, TOOLS).read(encode(model, text), prompt, prompt=messages)


def calls_in(message):
    return [tuple(call["function"].values()) for call in message.get("tool_calls", ())]


def family(name):
    return model_with(name, OWN_TEMPLATES.get(name))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", 'Hm.\n<tool_call>\n{"name": "f", "arguments": {"x": "1"}}\n</tool_call>'),
        ("smollm3", '<tool_call>{"name": "f", "arguments": {"x": "1"}}</tool_call>'),
        ("qwen3_coder", "<tool_call><function=f>\n<parameter=x>\n1\n</parameter></function>"),
        ("glm4moe", "<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>1</arg_value>\n</tool_call>"),
        ("llama3_1", '{"name": "f", "parameters": {"x": "1"}}'),
        ("llama3_1", '<|python_tag|>{"name": "f", "parameters": {"x": "1"}}<|eom_id|>'),
        ("mistral_large_4", '[TOOL_CALLS] [{"name": "f", "arguments": {"x": "1"}}]'),
        ("mistral_large_4", '[TOOL_CALLS]f[ARGS]{"x": "1"}'),
        ("deepseekv3", f'</think>{BEGIN}function{SEP}f\n```json\n{{"x": "1"}}\n```{END}'),
        ("deepseekv3_v5", f'{BEGIN}f{SEP}{{"x": "1"}}{END}'),
        (
            "deepseekv4_1_flash",
            f'</think><{DSML}function_calls>\n<{DSML}invoke name="f">\n'
            f'<{DSML}parameter name="x" string="true">1</{DSML}parameter>\n'
            f"</{DSML}invoke>\n</{DSML}function_calls>",
        ),
        (
            "deepseekv4_1_flash",
            f'</think><{DSML}tool_calls><{DSML}invoke name="f">{{"x": "1"}}</{DSML}invoke>',
        ),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.f <|constrain|>json<|message|>{"x": "1"}<|call|>',
        ),
        ("gemma4", '<|tool_call>call:f{x:<|"|>1<|"|>}<tool_call|><|tool_response>'),
        ("kimi", KIMI.replace("NAME", "f").replace("ARGUMENTS", '{"x": "1"}')),
        ("olmo3_instruct", '<function_calls>f(x="1")</function_calls>'),
        ("pythonic", "[f(x='1')]"),
        ("pythonic", "<|python_start|>[f(x='1')]<|python_end|>"),
    ],
)
def test_a_call_is_read(name, text):
    assert calls_in(read(family(name), text)) == [("f", {"x": "1"})]


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        (
            "llama3_2",
            '{"name": "f", "parameters": {"x": "a;b"}}; {"name": "clock"}',
            [("f", {"x": "a;b"}), ("clock", {})],
        ),
        ("qwen3", '<tool_call>{"name": "clock"}</tool_call>', [("clock", {})]),
        (
            "qwen3_coder",
            "<tool_call>\n<function=f>\n<parameter=x>\na\n<parameter=n>\n2\n</function></tool_call>",
            [("f", {"x": "a", "n": 2})],
        ),
        ("qwen3", "<tool_call>{oops}</tool_call>", [("", "{oops}")]),
        ("qwen3", f"<tool_call>{'[' * 500}{']' * 500}</tool_call>", [("", "[" * 500 + "]" * 500)]),
    ],
    ids=["joined", "no arguments", "no closing tag", "unreadable", "too deep"],
)
def test_a_call_that_is_written_loosely(name, text, calls):
    assert calls_in(read(family(name), text)) == calls


AWKWARD = "    print('</tool_call> </think> <think>')"


@pytest.mark.parametrize("has_response_template", [False, True])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", f"<tool_call>{json.dumps({'name': 'f', 'arguments': {'x': AWKWARD}})}"),
        (
            "qwen3_6",
            f"<tool_call>\n<function=f>\n<parameter=x>\n{AWKWARD}\n</parameter></function>",
        ),
        ("glm5", f"<tool_call>f<arg_key>x</arg_key><arg_value>{AWKWARD}</arg_value>"),
    ],
    ids=["json", "function tags", "key tags"],
)
def test_an_argument_keeps_its_markers_and_its_indentation(name, text, has_response_template):
    model = family(name)
    if has_response_template:
        add_response_schema(model.tokenizer)

    message = read(model, f"<think>Hm.</think>{text}</tool_call>")

    assert (message["reasoning_content"], calls_in(message)) == ("Hm.", [("f", {"x": AWKWARD})])


CALL = '<tool_call>{"name": "clock", "arguments": {}}</tool_call>'


@pytest.mark.parametrize("has_response_template", [False, True])
@pytest.mark.parametrize(
    ("name", "text", "answer"),
    [
        ("qwen3", "It is 4.<|im_end|>", "It is 4."),
        ("qwen3", f"<think>{CALL}</think>4", "4"),
        ("qwen3", f"<think>{CALL}", ""),
        ("qwen3_thinking_2507", f"Maybe {CALL}<|im_end|>", ""),
        ("qwen3", '{"name": "clock", "arguments": {}}', '{"name": "clock", "arguments": {}}'),
        ("llama3_1", '{"name": "Ada"}', '{"name": "Ada"}'),
        ("llama3_1", "<think>6?</think>4<|eot_id|>", "4"),
        ("glm5", "It has 6 sides", ""),
        ("gptoss", "<|channel|>analysis<|message|>It has 6 sides", ""),
        (
            "gptoss",
            "<|channel|>analysis<|message|>6?<|end|>"
            "<|start|>assistant<|channel|>final<|message|>4<|return|>",
            "4",
        ),
        ("gemma4", "<|channel>thought\n6?<channel|>4<turn|>", "4"),
    ],
)
def test_an_answer_is_no_call_and_has_no_reasoning(name, text, answer, has_response_template):
    model = family(name)
    if has_response_template:
        add_response_schema(model.tokenizer)

    message = read(model, text)

    assert (message["content"], calls_in(message)) == (answer, [])


def test_a_familys_own_markers_of_reasoning_count_only_for_it():
    texts = "[THINK]6?[/THINK]4", "[THINK]6?"

    assert [read(family("mistral_large_4"), text)["content"] for text in texts] == ["4", ""]
    assert [read(family("qwen3"), text)["content"] for text in texts] == list(texts)


def test_reasoning_that_the_prompts_last_message_began_is_reasoning():
    begun = [*ASKED, {"role": "assistant", "content": "<think>" + "Let me see. " * 20}]

    texts = "It has 6 sides", "6?</think>4"
    assert [read(family("qwen2_5"), text, begun)["content"] for text in texts] == ["", "4"]


@pytest.mark.parametrize("anchor", ["<|im_start|>assistant\n", "not in the prompt"])
def test_a_response_template_reads_a_format_that_is_otherwise_unknown(anchor):
    model = family("unknown")
    assert not TurnReader(model, Dataset()).reads_calls
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    model.tokenizer.response_template = {
        "start_anchor": anchor,
        "fields": {
            "thinking": {"open": "<muse>", "close": "</muse>", "content": "text"},
            "tool_calls": {
                "open_pattern": r"<run (?P<name>\w+)>",
                "close": "</run>",
                "repeats": True,
                "content": "json",
                "transform": call,
            },
            "content": {"close": "<|im_end|>", "content": "text"},
        },
    }

    message = read(model, '<muse>Hm.</muse>Here.<run f>{"n": "2"}</run><|im_end|>')

    assert TurnReader(model, Dataset()).reads_calls
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "Here.")
    assert calls_in(message) == [("f", {"n": 2})]
    assert read(model, "<muse>It has 6 sides")["content"] == ""
    assert calls_in(read(model, "<run f>{oops}</run>")) == [("", "<run f>{oops}</run>")]
