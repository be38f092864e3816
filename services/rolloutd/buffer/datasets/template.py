"""Fills `dataset.prompt_template` from a row, in one pass: what a cell holds is never a field."""

import re

from rolloutd.buffer.datasets.choices import Choices
from rolloutd.buffer.datasets.columns import as_text, find, spelling
from rolloutd.buffer.datasets.files.base import Columns
from rolloutd.buffer.datasets.messages import are_messages
from rolloutd.config.task import TEMPLATE_FIELD


def fill(template: str, columns: Columns, choices: Choices | None, label_key: str | None) -> str:
    def replace(field: re.Match[str]) -> str:
        if not (name := field["column"]):
            return field["literal"]
        key, value = find(columns, (name,))
        for_braces = f"For the text {field[0]} itself, write {{{field[0]}}}."
        if key is None and not _has(columns, name):
            raise ValueError(
                f"dataset.prompt_template names {field[0]}, but the row has {', '.join(columns)}. "
                f"{for_braces}"
            )
        if key and key == label_key:
            raise ValueError(
                f"the {field[0]} in dataset.prompt_template would show the model its label. "
                f"{for_braces} If the label is another column, set dataset.label_key."
            )
        if are_messages(value):
            raise ValueError(
                f"the {field[0]} in dataset.prompt_template is a list of messages, and a template "
                "makes one message. Use dataset.prompt_key."
            )
        return choices.lettered() if choices and key == choices.key else as_text(value)

    return TEMPLATE_FIELD.sub(replace, template)


def _has(columns: Columns, name: str) -> bool:
    """Whether the cell exists, though it may be empty."""
    outer, _, last = name.rpartition(".")
    inner = find(columns, (outer,))[1]
    return bool(spelling(columns, name) or (isinstance(inner, dict) and spelling(inner, last)))
