"""Warnings about a row that can be used: signs that it was not read whole."""

import re
from collections.abc import Iterator
from typing import Any

from rolloutd.buffer.datasets.columns import find, plain
from rolloutd.buffer.datasets.files.base import from_cell
from rolloutd.buffer.datasets.layout import Row
from rolloutd.buffer.datasets.media import IMAGE_MARK, MEDIA_NAME
from rolloutd.buffer.datasets.messages import MESSAGES_AS_TEXT
from rolloutd.buffer.datasets.rendering import Renderer
from rolloutd.config.task import Dataset, Task
from rolloutd.core.nesting import texts_in

_CHOICES = {"choice", "choices", "option", "options", "endings", "candidates"}
_SYSTEM = {"system"}
_QUESTION = {
    *("question", "problem", "prompt", "query", "instruction", "instructions", "input", "body"),
    *("context", "contexts", "ctx", "passage", "passages", "paragraph", "paragraphs", "article"),
    *("document", "documents", "story", "scenario", "background", "table", "premise", "hypothesis"),
    *("statement", "description", "stem", "sentence", "facts", "starter", "schema", "constraints"),
}
_PARTS = _CHOICES | _SYSTEM | _QUESTION
_LETTERS = set("ABCDE")
# With one of these words, a column tells about the question and is not a part of it.
_ABOUT = {
    *("id", "ids", "idx", "index", "uid", "hash", "type", "name", "source", "category", "language"),
    *("answer", "solution", "output", "label", "correct", "test", "tests", "raw", "original"),
}


def omissions(row: Row, task: Task, renderer: Renderer) -> Iterator[str]:
    """Each text is the same for all the rows that it applies to, so that they can be counted."""
    if not row.messages:
        return
    token = renderer.special_token_in(row.messages)
    if token and not (row.images and token == IMAGE_MARK):
        yield (
            f"the prompt's text holds {token}, which the model gets as that special token. If the "
            "prompt is templated already, set dataset.apply_chat_template to false."
        )
    yield from _in_columns(row, task.dataset)
    yield from _in_label(row, task)


def _in_columns(row: Row, dataset: Dataset) -> Iterator[str]:
    if MESSAGES_AS_TEXT.match(row.messages[-1]["content"]):
        yield "the prompt is text that looks like a list of messages. Save it as JSON."
    for name, own_name, value in _other_columns(row):
        words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", own_name).lower()))
        if words & _ABOUT or words == {"tool", "choice"} or not find(row.metadata, (name,))[1]:
            continue
        if isinstance(value, int | float) and not words <= _PARTS:  # Such as context_length.
            continue
        if name == "prompt" and _is_preamble(value):
            continue
        if isinstance(value, str) and words & _CHOICES and value.startswith(("[", "{")):
            value = from_cell(value)
        if any(map(MEDIA_NAME.match, words)):
            yield f"the model does not see the column '{name}', since images go in one named images"
        elif words == {"tools"} and not row.tools and value != "[]":
            yield f"the column '{name}' is no list of tool schemas, so the prompt shows none of it"
        elif (words & _PARTS or name in _LETTERS) and not _is_shown(value, row):
            yield (
                f"the column '{name}' looks like part of the question, but is not in the prompt. "
                f"{_remedy(name, words, value, row, dataset)}"
            )


def _is_preamble(value: object) -> bool:
    """As LeetCodeDataset's imports and helpers. Code that poses a task has a docstring."""
    is_code = isinstance(value, str) and re.match(r"\s*(from [\w.]+ )?import [\w*]", value)
    return bool(is_code) and not re.search("\"{3}|'{3}", str(value))


def _other_columns(row: Row) -> Iterator[tuple[str, str, Any]]:
    """The row's, and those beside a nested prompt: each one's path, own name and value."""
    yield from ((name, name, value) for name, value in row.metadata.items())
    holder, _, prompt = row.prompt_key.rpartition(".")
    if holder and isinstance(beside := find(row.metadata, (holder,))[1], dict):
        others = (name for name in beside if plain(name) != plain(prompt))
        yield from ((f"{holder}.{name}", name, beside[name]) for name in others)


def _in_label(row: Row, task: Task) -> Iterator[str]:
    if row.choices and row.label is not None:
        if not row.choices.has_letter(row.label):
            yield "the label names none of the choices. Mend it, or set dataset.label_key."
        elif task.judge.misses_letters:
            yield (
                f"the label is a choice's letter, which the {task.judge.name} judge misses in most "
                "sentences. Set judge to choice."
            )
    final_key, final = find(row.metadata, ("final_answer",))
    is_unused = final and not task.dataset.label_key and final_key != row.label_key
    if is_unused and str(row.label) not in (str(final), *texts_in(final)):
        yield f"the label differs from the column '{final_key}'. Choose with dataset.label_key."


def _is_shown(value: object, row: Row) -> bool:
    prompt = _squeezed(" ".join(message["content"] for message in row.messages))
    items = value if isinstance(value, list) else [value]
    numbers = [str(item) for item in items if type(item) in (int, float)]
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        value = value["text"]  # ARC's own names for its options are replaced by letters.
    return all(_squeezed(text) in prompt for text in (*texts_in(value), *numbers))


def _remedy(name: str, words: set[str], value: object, row: Row, dataset: Dataset) -> str:
    if words & _SYSTEM and dataset.prompt_key:
        return "dataset.prompt_key names the whole prompt, so unset it."
    if words & _SYSTEM and row.messages[0]["role"] == "system":
        return "The prompt has another system message."
    if not row.is_text:
        return "No setting adds to a list of messages, so put it in them."
    if words & _CHOICES and isinstance(value, list | dict):
        return f"To letter its options, set dataset.choices_key to {name}."
    return f"To add it, put {{{name}}} in dataset.prompt_template."


def _squeezed(text: str) -> str:
    return " ".join(text.split())
