"""Finds the final answer in a text."""

import re

_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
PLAIN_NUMBER = re.compile(rf"[-+]?{_DIGITS}")
_NUMBER_IN_TEXT = re.compile(rf"(?:(?<![\w)])-)?{_DIGITS}(?:/\d+)?")
# Four hashes are also a Markdown heading, so they mark an answer only where no word follows.
_MARKED_LINE = re.compile(r"(?:####(?![#\s]*[^\W\d]{2})|(?i:answer)\**\s*:)[\s*]*(.+)")
_PROSE = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{2,}")


def final_answer(response: str, *, strict: bool = False) -> str:
    """The last `\\boxed{}`, what follows `####` or `Answer:`, or if not strict the last number."""
    if boxed := last_boxed(response):
        return boxed
    if marked := _MARKED_LINE.findall(response):
        line = str(marked[-1]).strip("* ")
        numbers = _NUMBER_IN_TEXT.findall(line)
        return str(numbers[-1]) if numbers and _PROSE.search(line) and "\\" not in line else line
    return "" if strict else str(["", *_NUMBER_IN_TEXT.findall(response)][-1])


def last_boxed(text: str) -> str:
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for index, character in enumerate(rest if found else ""):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if depth == 0:
            return rest[:index]
    return ""
