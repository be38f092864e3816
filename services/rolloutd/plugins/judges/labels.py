"""Reads the labels of the built-in judges. It is quick enough for every row of a dataset."""

import math
import re
from typing import Any

from rolloutd.plugins.judges.answers import final_answer
from rolloutd.plugins.judges.notation import as_latex, undelimited

_WORDS_OF_A_SOLUTION = 25
_NO_NUMBERS = {
    "has points between its thousands; write 1250.5 or 1,250.5": re.compile(
        r"-?[1-9]\d{0,2}(?:(?:\.\d{3})+,\d+|(?:\.\d{3}){2,})"
    ),
    "ends in an operator": re.compile(r"[^A-Za-z]*[\d)] *[-+*/^=]"),
}


class BadLabel(ValueError):
    """No answer could be scored against this label."""

    def __init__(self, label: Any, cause: str) -> None:
        super().__init__(f"the label {label!r:.100} {cause}")


def texts(label: Any) -> list[str]:
    """The answers that a label accepts. A list accepts any of its items."""
    items = label if isinstance(label, list) and label else [label]
    for item in items:
        is_number = isinstance(item, int) or (isinstance(item, float) and math.isfinite(item))
        if not (is_number or isinstance(item, str)):
            raise BadLabel(label, "is not text, a number or a list of those")
    return [str(item).strip() for item in items]


def formulas(label: Any) -> list[str]:
    """The answers that a label accepts, in LaTeX. A worked solution gives its marked answer."""
    return [formula(text) for text in texts(label)]


def letters(label: Any) -> list[str]:
    """The answers that a label accepts, as capital letters."""
    found = [re.fullmatch(r"\(?([A-Za-z])[).]?", text) for text in texts(label)]
    if not all(found):
        raise BadLabel(label, "is not the letter of a choice, such as B")
    return [letter[1].upper() for letter in found if letter]


def formula(text: str) -> str:
    found = final_answer(text, strict=True) or as_latex(text)
    bare = undelimited(found)
    if not bare:
        raise BadLabel(text, "is empty")
    if len(re.findall(r"(?<!\S)[A-Za-z]{2,}(?!\S)", bare)) >= _WORDS_OF_A_SOLUTION:
        raise BadLabel(text, "is a long text with no marked answer; set dataset.label_key")
    for cause, pattern in _NO_NUMBERS.items():
        if pattern.fullmatch(bare):
            raise BadLabel(text, cause)
    return found
