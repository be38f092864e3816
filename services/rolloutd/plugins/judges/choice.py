"""The `choice` judge: 1 if the one letter that the answer chooses is the label."""

import re
from typing import Any

from rolloutd.config.loading import read_options
from rolloutd.config.section import Section
from rolloutd.config.task import Judge
from rolloutd.plugins.judges import labels
from rolloutd.plugins.judges.base import Scorer, right_or_wrong
from rolloutd.plugins.judges.marks import last_boxed, last_tagged, markers

_DECORATION = re.compile(r"\\(?:text|math)[a-z]*|\\[][() ]|[*${}`\"]")
_NAMED = r"(?:(?i:option|choice|letter) )?"
# "A" and "I" also open sentences, and any capital may be a variable.
_LETTER = (
    rf"{_NAMED}(?:[(\[]([A-Za-z])[)\]]|(?![AI] (?!(?:is|and|or|because|since|as)\b)[a-z])"
    r"([A-Z])(?![\w'^/]|\.\w|-\w| ?[+=<>])\)?|([a-z])(?=\)|\.?$))"
)
_OPENS_WITH_LETTER = re.compile(rf"\s*{_LETTER}")
_SECOND_LETTER = re.compile(rf"(?: *[,/&] *|,? (?:and|or) (?:maybe |perhaps )?| ){_LETTER}")
_IN_WORDS = re.compile(
    r"(?i:\b(?:(?:option|choice|statement|one) is|choose|pick|select|go with):? )"
    r"|(?=\b(?i:option|choice) \(?[A-Z]\)? is (?:the )?(?:correct|right|best))"
    r"|(?<!\S)(?=\(?[A-Z]\)? is (?:the )?(?:correct|right|best))"
)
_LISTED = re.compile(r"^\W*([A-Z])[.):]", re.MULTILINE)
_MENTIONED = re.compile(r"\(([A-Z])\)|\b(?i:option|choice) ([A-Z])\b|\bis:?\s+([A-Z])(?:[.)]|$)")


class Options(Section):
    pass


def build(judge: Judge) -> Scorer:
    read_options(Options, judge.options)
    return right_or_wrong(is_correct)


def is_correct(answer: str, label: Any) -> bool:
    return chosen(answer) in labels.letters(label)


def chosen(answer: str) -> str | None:
    """None if the answer chooses no letter, or several."""
    answer = last_tagged(answer) or answer
    if boxed := last_boxed(answer):
        return _opening_letter(_DECORATION.sub("", boxed))
    text = _DECORATION.sub("", answer).strip()
    marked = [marker.end for marker in markers(text)]
    for start in reversed(marked or [found.end() for found in _IN_WORDS.finditer(text)]):
        if _OPENS_WITH_LETTER.match(line := text[start:].partition("\n")[0]):
            return _opening_letter(line)
    if len(set(_LISTED.findall(text))) <= 1 and _OPENS_WITH_LETTER.match(text):
        return _opening_letter(text)
    last_line = text.rpartition("\n")[2]
    if re.fullmatch(rf"{_LETTER}\.?", last_line):
        return _opening_letter(last_line)
    mentioned = {"".join(groups) for groups in _MENTIONED.findall(text)} | {*_LISTED.findall(text)}
    return mentioned.pop() if len(mentioned) == 1 else None


def _opening_letter(text: str) -> str | None:
    first = _OPENS_WITH_LETTER.match(text)
    if not first or _SECOND_LETTER.match(text, first.end()):
        return None
    return "".join(first.groups("")).upper()
