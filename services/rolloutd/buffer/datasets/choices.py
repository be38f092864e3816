"""The options of a multiple-choice question, and the letter that its label names."""

import re
from dataclasses import dataclass
from itertools import takewhile
from string import ascii_uppercase as LETTERS
from typing import Any

from rolloutd.buffer.datasets.columns import find
from rolloutd.buffer.datasets.files.base import Columns, from_cell
from rolloutd.config.task import Dataset

_KEYS = ("choices", "options")
_LETTER = re.compile(r"\(?([A-Za-z])[.)]?")
_LETTER_AND_TEXT = re.compile(r"\(?([A-Z])[.):]\s*(.+)", re.DOTALL)
_WHOLE_NUMBER = re.compile(r"-?\d{1,9}(\.0)?")


@dataclass(frozen=True)
class Choices:
    key: str  # The column that holds the options. Empty if each option has its own column.
    texts: list[str]
    names: list[str]  # The row's own names for the options, as in ARC. Empty for a plain list.

    def lettered(self) -> str:
        pairs = list(zip(LETTERS, self.texts, strict=False))
        if all(re.match(rf"\(?{letter} ?[.):]", text) for letter, text in pairs):
            return "\n".join(self.texts)
        return "\n".join(f"{letter}. {text}" for letter, text in pairs)

    def are_in(self, question: str) -> bool:
        """Whether the question lists the options with letters. "Is 5 or 7 larger?" does not."""
        return self.lettered() in question or all(
            text in question and re.search(rf"\b{letter}[.):]\s*{re.escape(text)}", question)
            for letter, text in zip(LETTERS, self.texts, strict=False)
        )

    def has_letter(self, label: Any) -> bool:
        letters = list(LETTERS[: len(self.texts)])
        return all(one in letters for one in (label if isinstance(label, list) else [label]))

    def letter_of(self, label: Any, kind: str | None) -> Any:
        """`kind` is `dataset.choice_label`. Unset, text that names no option stays as it is."""
        if isinstance(label, list):
            return [self.letter_of(one, kind) for one in label]
        if label in (None, "") or not isinstance(label, str | int | float):
            return label
        text = str(label).strip()
        if kind is None and text in self.names:
            return LETTERS[self.names.index(text)]
        places = self._places(text)
        if kind:
            kinds = [kind]
        elif type(label) in (int, float) and "index" in places:
            kinds = ["index"]
        else:
            kinds = ["letter", "index", "text"]
        named = {k: LETTERS[places[k]] for k in kinds if 0 <= places.get(k, -1) < len(self.texts)}
        if len(set(named.values())) > 1:
            readings = " or ".join(f"{letter} (by {k})" for k, letter in named.items())
            raise ValueError(f"the label {label!r} may mean {readings}. Set dataset.choice_label.")
        if not named and (kind or places):
            raise ValueError(
                f"the label {label!r:.100} names none of its {len(self.texts)} choices. Set "
                "dataset.choice_label to index (from 0), number (from 1), letter or text; or, to "
                "leave the choices out, set dataset.prompt_key."
            )
        return next(iter(named.values()), label)

    def _places(self, label: str) -> dict[str, int]:
        """The option's place from 0, for each way in which the label can be read."""
        places = {}
        if letter := _LETTER.fullmatch(label):
            places["letter"] = LETTERS.index(letter[1].upper())
        if _WHOLE_NUMBER.fullmatch(label):
            places |= {"index": int(float(label)), "number": int(float(label)) - 1}
        if label in (texts := [text.strip() for text in self.texts]):
            places["text"] = texts.index(label)
        elif (both := _LETTER_AND_TEXT.fullmatch(label)) and both[2] in texts:
            places["letter"] = LETTERS.index(both[1])
        return places


def find_choices(columns: Columns, dataset: Dataset, label: Any) -> Choices | None:
    key, value = find(columns, (dataset.choices_key,) if dataset.choices_key else _KEYS)
    if key is None and not dataset.choices_key:
        own = ((letter, find(columns, (letter,))[1]) for letter in LETTERS)
        value = dict(takewhile(lambda pair: pair[1] is not None, own))
        # With no more evidence, columns a, b and c are as likely to be a problem's numbers.
        if not (str(label).strip().upper() in value or columns.keys() >= set("ABCD")):
            return None
    names, texts = _options(value)
    if 2 <= len(texts) <= len(LETTERS) and all(isinstance(t, str | int | float) for t in texts):
        return Choices(key or "", list(map(str, texts)), list(map(str, names)))
    if dataset.choices_key:
        raise ValueError(
            f"dataset.choices_key must name a list of 2 to {len(LETTERS)} options, but "
            f"{dataset.choices_key} is {value!r:.100}; the row has {', '.join(columns)}"
        )
    return None


def _options(value: Any) -> tuple[list[Any], list[Any]]:
    """The options' own names, if they have any, and their texts."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = from_cell(value)
    if isinstance(value, list):
        if all(isinstance(one, dict) and one.keys() >= {"label", "text"} for one in value):
            return [one["label"] for one in value], [one["text"] for one in value]
        return [], value
    if not isinstance(value, dict):
        return [], []
    names, texts = value.get("label"), value.get("text")
    if isinstance(names, list) and isinstance(texts, list) and len(names) == len(texts):
        return names, texts
    given = {str(name).upper(): text for name, text in value.items() if text is not None}
    letters = sorted(given)
    is_lettered = letters == list(LETTERS[: len(letters)])
    return (letters, [given[letter] for letter in letters]) if is_lettered else ([], [])
