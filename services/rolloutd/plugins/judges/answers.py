"""Finds the formula that a text gives as its final answer. math-verify then reads that formula.

math-verify can search a whole text too, but it takes the first number after any "answer", cuts
`2*sqrt(3)` down to 2, and goes back to earlier formulas when it cannot read the last. Each of those
rewards a wrong answer. The other judges use this module too, so it does not import sympy.
"""

import re

from rolloutd.plugins.judges.marks import MARKER, last_boxed, last_tagged
from rolloutd.plugins.judges.notation import FUNCTIONS, as_latex, undelimited

_DISPLAY = r"\$\$(?s:.{1,2000}?)\$\$|\\\[(?s:(?!(?<!\\)\\\[).){1,2000}?\\\]"
# Two prices in one sentence are no formula: no digit follows a closing dollar sign.
_DELIMITED = rf"{_DISPLAY}|\\\(.{{1,2000}}?\\\)|(?<![\\\d])\$(?:\\.|[^$\\\n]){{1,2000}}\$(?!\d)"
_NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_PIECE = "|".join(
    [
        _DELIMITED,
        r"\\(?:text|math)[a-z]*\s*\{[^{}]*\}|\\[A-Za-z]+|\\.",
        _NUMBER,
        rf"(?<![A-Za-z])(?:{FUNCTIONS}|(?![aAI] [a-z])[A-Za-z])(?![A-Za-z']|&[A-Z])(?<!'[a-z])",
        r"(?<=[\d+*=])[abcxyz]{2,3}\b|[-+*/^_=<>()\[\]{}|%$]|(?<=\d):(?=\d)|!(?=[ ]?[-+*/=}])",
    ]
)
_FORMULA = re.compile(rf"(?:{_PIECE})(?:(?!(?<=\d)[ \t]+\d)[ \t]*(?:{_PIECE}))*")
_JOINER = re.compile(r" *(?:,|,? *(?:and|or)) *")
_LINE = re.compile(rf"(?:{_DISPLAY}|.)+")
_ASIDE = re.compile(
    rf"({_DELIMITED})|(?<=\d) \([\d\s.+*/=x-]*(?:\\times[\d\s.=]*)*\)"
    rf"| \((?=[^()]{{0,200}}?(?<![\\A-Za-z])(?!{FUNCTIONS})[A-Za-z]{{3}})[^()]{{1,200}}\)"
)
_MATHEMATICS = re.compile(r"[\d$\\]")
_OPENING = re.compile(r"(?:\W|about|approximately|around|exactly|equal to)*")
_LOOSE_ENDS = re.compile(r"^(?:[+*/^_=<>)\]}% ]|- )+|[-+*/^_=<>(\[{ ]{1,20}$")
# A step of the working, on which a text was cut off. sympy could take minutes over one.
_WORKING = re.compile(r"\\(?:sum|prod|int|lim)|\^\{[^{}]*\^|.{400}", re.DOTALL)


def final_answer(text: str, *, strict: bool = False) -> str:
    """The answer in LaTeX, or "". With `strict`, a sentence is not enough to mark it."""
    tagged = last_tagged(text)
    if boxed := last_boxed(tagged or text):
        return as_latex(boxed)
    text = as_latex(tagged or text)
    marked = [marker for marker in MARKER.finditer(text) if not (strict and marker["in_words"])]
    for marker in reversed(marked[-5:]):  # This passes over "I hope this answer is helpful".
        line = _line_at(text, marker.end())
        if (formula := _stated_in(line)) or not marker["in_words"]:
            return formula or line
    if marked and not _MATHEMATICS.search(text, marked[-1].end()):
        return _line_at(text, marked[-1].end())  # "The answer is Evelyn."
    if tagged and "\n" not in text:
        return _stated_in(text) or text
    if strict and not tagged:
        return ""
    formula = next(filter(None, map(_last_in, reversed(_LINE.findall(text)))), text.strip())
    return "" if _WORKING.search(formula.rpartition("=")[2]) else formula


def _line_at(text: str, start: int) -> str:
    line = _LINE.match(text, start, start + 4000)
    return line[0] if line else ""


def _stated_in(line: str) -> str:
    """The formula that opens the line, as in "12 apples for 4 children", or else its last."""
    line = _without_asides(line)
    lists = _lists(line)
    if lists and _OPENING.fullmatch(line, 0, lists[0][0].start()):
        return _joined(lists[0])
    return _last_in(line)


def _last_in(line: str) -> str:
    line = _without_asides(line)
    for items in reversed(_lists(line)):
        start, end, formula = items[0].start(), items[-1].end(), _joined(items)
        if not _MATHEMATICS.search(line, start, end):
            continue
        if formula.isalpha() and not line.endswith((" is ", " equals "), 0, start):
            continue  # "12 for every $n$"
        if line[end : end + 2].strip().isalpha() and not formula.startswith("("):
            formula = _joined(items[-1:])  # "In 2020, 15 people came."
        return re.sub(r"^\d+-(?=\d+$)", "", formula)  # "pages 3-5"
    return ""


def _without_asides(line: str) -> str:
    shorter = _ASIDE.sub(lambda found: found[1] or "", line)
    return shorter if _MATHEMATICS.search(shorter) else line


def _lists(line: str) -> list[list[re.Match[str]]]:
    """The line's formulas. Those joined by a comma, "and" or "or" are in one list."""
    lists: list[list[re.Match[str]]] = []
    for formula in _FORMULA.finditer(line):
        if not re.search(r"\w", formula[0]):
            continue
        if lists and _JOINER.fullmatch(line, lists[-1][-1].end(), formula.start()):
            lists[-1].append(formula)
        else:
            lists.append([formula])
    return lists


def _joined(items: list[re.Match[str]]) -> str:
    text = _LOOSE_ENDS.sub("", undelimited(", ".join(item[0] for item in items)))
    if text.count("(") + text.count("[") != text.count(")") + text.count("]"):
        text = text.strip("()[]")  # The bracket belongs to the sentence.
    return text.strip()
