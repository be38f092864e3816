"""Rows in the layouts of public datasets, each with the prompt and the label that it must give."""

from typing import Any, NamedTuple


class Layout(NamedTuple):
    row: dict
    prompt: str  # As the tests' chat template writes it, between its BOS and "\nassistant:".
    label: Any
    settings: dict = {}  # noqa: RUF012 - nothing changes it


def chat(*turns):
    return [{"role": role, "content": text} for role, text in turns]


PETS = {"question": "Q", "choices": ["ant", "bee", "cat", "dog"]}
LETTERED = "user: Q\n\nA. ant\nB. bee\nC. cat\nD. dog"
NUMBERS = {"question": "Q", "choices": ["2", "4", "1"]}
NUMBERED = "user: Q\n\nA. 2\nB. 4\nC. 1"
WORKED = {"question": "Q", "solution": ["Work, so \\boxed{5}."], "final_answer": ["5"]}
SVAMP = {"Body": "B", "Question": "Q", "Answer": 4.0}
ANSWERED = chat(("user", "Q"), ("assistant", "It is\n#### 4"))
BY_LETTER = dict(zip("ABCD", PETS["choices"], strict=True))

LAYOUTS = {
    "gsm8k": Layout({"question": "Q", "answer": "Work\n#### 4"}, "user: Q", "4"),
    "math": Layout({"problem": "Q", "solution": "So $\\boxed{{4}}$."}, "user: Q", "{4}"),
    "token ids stay as they are": Layout({"prompt": [40], "system": "S", "label": 1}, "", 1),
    # Labels
    "olympiadbench": Layout(WORKED, "user: Q", ["5"]),
    "final_answer alone": Layout({"question": "Q", "final_answer": "5"}, "user: Q", "5"),
    "final_answer as a csv holds it": Layout(WORKED | {"final_answer": "['5']"}, "user: Q", ["5"]),
    "final_answer is an interval": Layout(WORKED | {"final_answer": "[1, 2]"}, "user: Q", "[1, 2]"),
    "final_answer is empty": Layout(WORKED | {"final_answer": []}, "user: Q", WORKED["solution"]),
    "final_answer is the boxed one": Layout(
        {"question": "Q", "solution": "\\boxed{5}", "final_answer": "5"}, "user: Q", "5"
    ),
    "label_key wins": Layout(WORKED, "user: Q", WORKED["solution"], {"label_key": "solution"}),
    # The assistant's last message
    "an answered chat": Layout({"messages": ANSWERED, "answer": 7}, "user: Q", 7),
    "its reply as the label": Layout({"messages": ANSWERED}, "user: Q", "4"),
    "a heading marks no label": Layout(
        {"messages": chat(("user", "Q"), ("assistant", "#### Step\n4"))}, "user: Q", "#### Step\n4"
    ),
    "earlier replies stay": Layout(
        {"messages": [*ANSWERED, *chat(("user", "R"))], "label": 1},
        "user: Q\nassistant: It is\n#### 4\nuser: R",
        1,
    ),
    "answered, with keys": Layout(
        {"chat": ANSWERED, "gold": 7}, "user: Q", 7, {"prompt_key": "chat", "label_key": "gold"}
    ),
    # Choices
    "mmlu": Layout(PETS | {"answer": 2}, LETTERED, "C"),
    "the first choice": Layout(PETS | {"answer": 0}, LETTERED, "A"),
    "a choice by its letter": Layout(PETS | {"answer": "(c)"}, LETTERED, "C"),
    "a choice by its text": Layout(PETS | {"answer": "cat"}, LETTERED, "C"),
    "two right choices": Layout(PETS | {"answer": [0, 2]}, LETTERED, ["A", "C"]),
    "choices as a csv holds them": Layout(
        PETS | {"choices": str(PETS["choices"]), "answer": "2"}, LETTERED, "C"
    ),
    "an index among numbers": Layout(NUMBERS | {"answer": 2}, NUMBERED, "C"),
    "choice_label text": Layout(NUMBERS | {"answer": 2}, NUMBERED, "A", {"choice_label": "text"}),
    "choices from 1": Layout(NUMBERS | {"answer": 2}, NUMBERED, "B", {"choice_label": "number"}),
    "arc": Layout(
        PETS | {"choices": {"text": PETS["choices"], "label": list("1234")}, "answerKey": "3"},
        LETTERED,
        "C",
    ),
    "medqa": Layout({"question": "Q", "options": BY_LETTER, "answer": "cat"}, LETTERED, "C"),
    "a column for each choice": Layout(
        {"question": "Q", **BY_LETTER, "answer": "C"}, LETTERED, "C"
    ),
    "choices with letters of their own": Layout(
        {"question": "Q", "options": ["A)1", "B)2"], "answer": "B"}, "user: Q\n\nA)1\nB)2", "B"
    ),
    "choices that the question lists": Layout(
        {"question": "Q (A) x (B) y", "choices": ["x", "y"], "answer": "B"},
        "user: Q (A) x (B) y",
        "B",
    ),
    "choices that the question only mentions": Layout(
        {"question": "x or y?", "choices": ["x", "y"], "answer": 1},
        "user: x or y?\n\nA. x\nB. y",
        "B",
    ),
    "choices_key": Layout(
        {"q": "Q", "endings": PETS["choices"], "gold": "2"},
        LETTERED,
        "C",
        {"prompt_key": "q", "label_key": "gold", "choices_key": "endings"},
    ),
    "choices under prompt_key": Layout(
        PETS | {"answer": 2}, "user: Q", 2, {"prompt_key": "question"}
    ),
    "choices under label_key": Layout(PETS | {"answer": 2}, LETTERED, "C", {"label_key": "answer"}),
    "a choice by its letter and text": Layout(PETS | {"answer": "C. cat"}, LETTERED, "C"),
    "choices as numpy prints them": Layout(
        {"question": "Q", "choices": "['ant' \"bee's\"\n 'cat']", "answer": "2"},
        "user: Q\n\nA. ant\nB. bee's\nC. cat",
        "C",
    ),
    "three columns of numbers to choose from": Layout(
        {"question": "Q", "a": 2, "b": 4, "c": 1, "answer": "c"}, NUMBERED, "C"
    ),
    "a problem's numbers as a csv holds them": Layout(
        {"question": "Q", "a": "1", "b": "2", "c": "3", "d": "4", "answer": "2"}, "user: Q", "2"
    ),
    "other options": Layout({"question": "Q", "options": {"n": 2}, "answer": 9}, "user: Q", 9),
    "a problem's numbers": Layout(
        {"question": "Q", "a": 1, "b": 2, "c": 3, "d": 4, "answer": 2}, "user: Q", 2
    ),
    # Prompts in several columns
    "svamp": Layout(SVAMP, "user: B\n\nQ", 4),
    "a body that the question holds": Layout(SVAMP | {"Question": "B Q"}, "user: B Q", 4),
    "svamp under prompt_key": Layout(SVAMP, "user: Q", 4, {"prompt_key": "Question"}),
    "alpaca": Layout({"instruction": "I", "input": "X", "output": "4"}, "user: I\n\nX", "4"),
    "alpaca with no input": Layout({"instruction": "I", "input": "", "output": 0}, "user: I", 0),
    "an input that the instruction holds": Layout(
        {"instruction": "Is it a vowel?", "input": "a"}, "user: Is it a vowel?\n\na", None
    ),
    "an input that is a number": Layout({"instruction": "I", "input": 0}, "user: I\n\n0", None),
    "slime": Layout({"input": chat(("user", "Q")), "label": "4"}, "user: Q", "4"),
    "an input beside a prompt": Layout(
        {"prompt": "Q", "input": "X", "output": "Y"}, "user: Q", None
    ),
    "a system column": Layout(
        {"system": "S", "question": "Q"}, "system: S\nuser: Q", None, {"system_prompt": "T"}
    ),
    "an empty system column": Layout(
        {"system": "", "question": "Q"}, "system: T\nuser: Q", None, {"system_prompt": "T"}
    ),
    "a system column and a system message": Layout(
        {"system": "S", "prompt": chat(("system", "T"), ("user", "Q"))}, "system: T\nuser: Q", None
    ),
    "a system column under prompt_key": Layout(
        {"system": "S", "question": "Q"}, "user: Q", None, {"prompt_key": "question"}
    ),
    "a template": Layout(
        {"system": "S", "Long Passage": "P", "meta": {"n": 3}, "hint": None, "label": 1},
        "system: S\nuser: P, 3.",
        1,
        {"prompt_template": "{long_passage}, {meta.n}{hint}."},
    ),
    "a template with choices": Layout(
        PETS | {"answer": 2},
        f"{LETTERED}\nWhich?",
        "C",
        {"prompt_template": "{question}\n\n{choices}\nWhich?"},
    ),
    "braces in a template and its cells": Layout(
        {"q": "{answer} {{q}} {0} \\1 {% x %}", "answer": 1},
        'user: {answer} {{q}} {0} \\1 {% x %} \\boxed{} \\frac{1}{\\sqrt{2}} {"a": 1} {answer}',
        1,
        {"prompt_template": '{q} \\boxed{} \\frac{1}{\\sqrt{2}} {"a": 1} {{answer}}'},
    ),
    # Other spellings of messages
    "sharegpt": Layout(
        {
            "system": "S",
            "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "4"}],
        },
        "system: S\nuser: Q",
        "4",
    ),
    "sharegpt as a csv holds it": Layout(
        {"conversations": '[{"from": "human", "value": "Q"}]'}, "user: Q", None
    ),
    "messages as text": Layout({"messages": '[{"role": "user", "content": "Q"}]'}, "user: Q", None),
    "xtuner's parts": Layout(
        {"messages": chat(("user", [{"type": "text", "value": "Q"}, {"text": "R"}]))},
        "user: QR",
        None,
    ),
    # Text that only looks like something else
    "json that is no chat": Layout(
        {"prompt": '[{"role": "cook"}]'}, 'user: [{"role": "cook"}]', None
    ),
    "an image tag with no image": Layout(
        {"question": "Is <image> SVG?", "image_path": None}, "user: Is <image> SVG?", None
    ),
    "a special token in a sentence": Layout(
        {"question": "Is <s> HTML?"}, "user: Is <s> HTML?", None
    ),
}


def tool(name, **parameters):
    schema = {"type": "object", "properties": parameters, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def called(arguments):
    call = {
        "id": "abcdefghi",
        "type": "function",
        "function": {"name": "f", "arguments": arguments},
    }
    return [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "R", "tool_call_id": "abcdefghi"},
    ]


TOOL_ROWS = [
    {"prompt": called({"city": "Oslo"}), "tools": [tool("f", city={"type": "string"})]},
    {"prompt": called({"n": 3}), "tools": [tool("f", n={"type": "integer", "default": 1})]},
]
