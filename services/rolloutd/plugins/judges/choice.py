"""The `choice` judge: 1 if the one letter that the answer chooses is the label.

No answer is right for two labels. A letter inside a formula or an option's text chooses nothing.
"""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from string import ascii_uppercase
from typing import Any

from rolloutd.core.group import Group, Rollout
from rolloutd.core.messages import text_of
from rolloutd.plugins.judges import labels
from rolloutd.plugins.judges.base import BuiltIn
from rolloutd.plugins.judges.marks import MARKER, around_last_box, last_tagged

_DECORATION = re.compile(r"\\(?:text|math)[a-z]*|\\[][()]|[*${}`\"]")
_SPACE = re.compile(r"(?:\\[ ,;:]|\\q?quad|[^\S\n]|~)+")
_BEFORE_ITS_FORMULA = re.compile(r"(?<=\b[A-Z]) (?=\$[^\s.]|\\\()")
# Chinese, Japanese and Korean leave no space around a letter.
_UNSPACED = re.compile(r"[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]+")
_PUNCTUATION = str.maketrans("。、【】「」", ".,[][]")

_NAMED = r"(?:(?i:option|choice|letter|选项|opción|opção|l'option|вариант) )?"
_IN_A_FORMULA = r"[\w'^/(\[|]|\.\w|-\w| ?[\\+=<>^\u00b1\u00b7\u00d7\u2190-\u22ff]| [-/] \w\b"
# "A" and "I" also open sentences, and any capital may be a variable.
_LETTER = (
    rf"{_NAMED}(?:[(\[] ?([A-Za-z]) ?[)\]]|(?![AI] (?!(?:is|and|or|because|since|as)\b)[a-z])"
    rf"([A-Z])(?!{_IN_A_FORMULA})\)?|([a-z])(?=\)|\.?$))"
)
_OPENS_WITH_LETTER = re.compile(rf"\s*{_LETTER}")
_LETTER_ALONE = re.compile(rf"\s*{_LETTER} ?(?:\.(?!\w)|$)")
_JOINER = "and|or|和|与|或者?|及|と|か|または|또는|и|или|y|o|e|et|ou|und|oder"
_SECOND_LETTER = re.compile(
    rf"(?: *[,/&] *|,? \(?(?:{_JOINER}) (?:maybe |perhaps |possibly )?| ){_LETTER}"
)
_IS_RULED_OUT = re.compile(
    r" (?:is (?:wrong|incorrect|not (?:it|right|correct|the answer))|can(?:not|'t) be)\b"
)
_ANSWER_IN_OTHER_LANGUAGES = re.compile(
    r"(?:答案|答え|正解|정답|正确的?选项|(?<![不别])[选選][择擇]?(?![项項择擇])"
    r"|(?i:\b(?:ответ|respuesta|resposta|risposta|réponse|antwort)"
    r"(?: (?:correcta|correta|corretta|correcte|finale?))?))"
    r"(?:应该?|就)?(?:[是为為]?选项|[是为為选は은]| (?:es|é|è|est|ist|lautet)(?: la| a)?\b| [-—])?"
    r" ?(?P<colon>:)?\s*"
)
_IN_WORDS = re.compile(
    r"(?i:\b(?:(?:option|choice|statement|one) is|choose|pick|select|go with):? )"
    r"|(?=\b(?i:option|choice) \(?[A-Z]\)? is (?:the )?(?:correct|right|best))"
    r"|(?<!\S)(?=\(?[A-Z]\)? (?:is (?:the )?(?:correct|right|best)|(?:选?项)?是?正确))"
)
_LISTED = re.compile(r"^[^\w\n]*([A-Z])[.):] ?(.*)", re.MULTILINE)
_MENTIONED = re.compile(
    r"(?<!\w)\(([A-Z])\)|\b(?i:option|choice) ([A-Z])\b|\bis:?\s+([A-Z])(?:[.)]|$)"
)
_LONGEST_LINE = 2_000


class ChoiceJudge(BuiltIn):
    def score(self, rollout: Rollout, group: Group) -> bool:
        asked = [text_of(message) for message in group.messages if message.get("role") == "user"]
        return is_correct(rollout.answer, group.label, "".join(asked[-1:]))


def is_correct(answer: str, label: Any, question: str = "") -> bool:
    return chosen(answer, question) in labels.letters(label)


def chosen(answer: str, question: str = "") -> str | None:
    """None if the answer chooses no letter, or several.

    The options that `question` lists tell "E. coli" from option E.
    """
    options = _options_in(question)
    before, boxed, after = map(_plain, around_last_box(last_tagged(answer) or answer))
    if _opens_with_letter(boxed, options):
        # A boxed letter may be a variable, so a plain statement after it has the last word.
        firm = (line for line, is_firm in _marked(after) if is_firm or _LETTER_ALONE.match(line))
        lines = [boxed, *firm]
    else:  # A box that holds a formula is a part of the working.
        text = f"{before} [box] {after}" if boxed else after
        lines = [line for line, _ in _marked(text)]
        if not any(_opens_with_letter(line, options) for line in lines):
            lines = [_line_at(text, found.end()) for found in _IN_WORDS.finditer(text)]
    for line in reversed(lines):
        if _opens_with_letter(line, options):
            return _opening_letter(line, options)
    return _unmarked(after, options)


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).translate(_PUNCTUATION)
    text = _DECORATION.sub("", _BEFORE_ITS_FORMULA.sub(") ", text))
    return re.sub(r" (?=[.,:\n])", "", _SPACE.sub(" ", _UNSPACED.sub(r" \g<0> ", text))).strip()


def _options_in(question: str) -> dict[str, str]:
    """The last list that is lettered from A, by letter."""
    options: dict[str, str] = {}
    for letter, text in _LISTED.findall(_plain(question)):
        if letter == "A":
            options = {}
        if ascii_uppercase.index(letter) == len(options):
            options[letter] = text.strip().removesuffix(".")
    return options


def _marked(text: str) -> Iterator[tuple[str, bool]]:
    """What follows each mark of an answer, in order, and whether the mark is more than words."""
    marks = {m.end(): not m["in_words"] for m in MARKER.finditer(text)}
    marks |= {m.end(): bool(m["colon"]) for m in _ANSWER_IN_OTHER_LANGUAGES.finditer(text)}
    return ((_line_at(text, start), marks[start]) for start in sorted(marks))


def _line_at(text: str, start: int) -> str:
    return text[start : start + _LONGEST_LINE].partition("\n")[0]


def _unmarked(text: str, options: Mapping[str, str]) -> str | None:
    listed = {letter for letter, _ in _LISTED.findall(text)}
    if len(listed) <= 1 and _opens_with_letter(text, options):
        return _opening_letter(text, options)
    last_line = text.rpartition("\n")[2]
    if re.fullmatch(rf"{_LETTER}\.?", last_line):
        return _opening_letter(last_line, options)
    for option in options.values():
        text = text.replace(option, " ") if _is_more_than_a_letter(option) else text
    mentioned = {"".join(groups) for groups in _MENTIONED.findall(text)}
    mentioned |= {letter for letter, _ in _LISTED.findall(text)}
    return mentioned.pop() if len(mentioned) == 1 else None


def _opens_with_letter(text: str, options: Mapping[str, str]) -> bool:
    if _with_its_option(text, options):
        return True
    whole = text.strip().removesuffix(".")
    is_an_option = whole in options.values() and _is_more_than_a_letter(whole)
    found = None if is_an_option else _OPENS_WITH_LETTER.match(text)
    return bool(found and not _IS_RULED_OUT.match(text, found.end()))


def _is_more_than_a_letter(text: str) -> bool:
    return len(text.strip("()[].")) > 1


def _with_its_option(text: str, options: Mapping[str, str]) -> tuple[str, int] | None:
    """For text such as "(C) A and B": the letter, and where that option's own text ends."""
    found = re.match(rf"\s*{_NAMED}[(\[]?([A-Z])(?:[)\].:]+ ?|,? (?:- )?)", text)
    if found and (option := options.get(found[1])) and text.startswith(option, found.end()):
        return found[1], found.end() + len(option)
    return None


def _opening_letter(text: str, options: Mapping[str, str]) -> str | None:
    if whole := _with_its_option(text, options):
        letter, end = whole
    elif first := _OPENS_WITH_LETTER.match(text):
        letter, end = "".join(first.groups("")).upper(), first.end()
    else:
        return None
    return None if _SECOND_LETTER.match(text, end) else letter
