"""The `math` judge: 1 if the response's final answer equals the label, else 0."""

import logging
import re
from decimal import Decimal
from typing import Any

import math_verify

from rolloutd.contexts import JudgeContext

# It warns that its own timeouts are off. They need signals; the plugin pool's timeout does not.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
_PLAIN_NUMBER = re.compile(rf"[-+]?{_DIGITS}")
_NUMBER_IN_TEXT = re.compile(rf"(?:(?<![\w)])-)?{_DIGITS}(?:/\d+)?")
# Four hashes are also a Markdown heading, so they mark an answer only where no word follows.
_MARKED_LINE = re.compile(r"(?:####(?![#\s]*[^\W\d]{2})|(?i:answer)\**\s*:)[\s*]*(.+)")
_PROSE = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{2,}")


def judge(context: JudgeContext) -> float:
    return float(is_correct(context.rollout.response, context.group.label))


def is_correct(response: str, label: Any) -> bool:
    if not isinstance(label, str | int | float):
        raise ValueError(f"the label must be a number or text, not {label!r:.100}")
    expected, answer = _tidy(str(label)), _tidy(final_answer(response))
    if not expected:
        raise ValueError("the label is empty")
    if not answer or answer == expected:
        return bool(answer)
    if _PLAIN_NUMBER.fullmatch(expected) and _PLAIN_NUMBER.fullmatch(answer):
        return Decimal(expected.replace(",", "")) == Decimal(answer.replace(",", ""))
    # math-verify counts an answer that it cannot read or compare as wrong.
    return bool(math_verify.verify(_parse(expected), _parse(answer), timeout_seconds=None))


def final_answer(response: str) -> str:
    """The last `\\boxed{}`, else what follows `####` or `Answer:`, else the last number."""
    if boxed := _last_boxed(response):
        return boxed
    if marked := _MARKED_LINE.findall(response):
        line = str(marked[-1]).strip("* ")
        numbers = _NUMBER_IN_TEXT.findall(line)
        return str(numbers[-1]) if numbers and _PROSE.search(line) and "\\" not in line else line
    return str(["", *_NUMBER_IN_TEXT.findall(response)][-1])


def _last_boxed(text: str) -> str:
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for index, character in enumerate(rest if found else ""):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if depth == 0:
            return rest[:index]
    return ""


def _tidy(text: str) -> str:
    return text.replace("\\$", "").replace("$", "").strip().rstrip(".")


def _parse(text: str) -> list[Any]:
    if _PLAIN_NUMBER.fullmatch(text):
        text = f"{Decimal(text.replace(',', '')):f}"
    return list(math_verify.parse(f"\\boxed{{{text}}}", parsing_timeout=None))
