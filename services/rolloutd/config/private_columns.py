"""What of a row the model may come to see: its columns, less any label, solution or tests.

What is left out must not itself tell the label. So a column is never left out for being equal to a
short label, nor is one option of several.
"""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from rolloutd.config.section import words_of
from rolloutd.config.task import Dataset
from rolloutd.core.messages import text_of

Place = tuple[str, ...]
"""The keys that lead to a value. A list adds none, so one place names a key in all its items."""

_ANY_WORD = re.compile(
    r"\b(answer(key)?|ans|label|solution|sol|(ground)?truth|gt|gold(en)?|oracle|expected|correct"
    r"|rationale|explanation|cot|proof|rubric|verifier|verification|checker|(unit)?test(case)?"
    r"|assert(ion)?|(fail|pass) to pass)s?\b"
)
# These words also qualify others, as in `target_language`, so they count only at a name's end.
_LAST_WORD = re.compile(
    r"\b(target|reference|response|completion|generation|output|result|reasoning|patch|io|chosen"
    r"|rejected|pred(iction)?|eval script)(e?s)?( (text|str|json|list|code|value|sql))?$"
    r"|^(code|sql|equation|harbor task|harbor digest)$"
)
# With one of these endings, a column only tells about the private thing, as `answer_type` does.
_ABOUT = re.compile(r"\b(id|type|format|language|lang|framework|timeout|count|length|prompt)s?$")
_OPTION = re.compile(r"\b(option|choice|candidate|ending|distractor)s?\b|^[a-z]$")
_OPENS_A_VALUE = re.compile(r"""\s*(\{\s*["']|\[\s*[\[{("']|"\s*[\[{])""")
_SHORTEST_COPY = 24  # In characters. A shorter value may equal the label by chance.


class Row(Protocol):
    """A `Group`, or a row of a dataset."""

    @property
    def metadata(self) -> Mapping[str, Any]: ...
    @property
    def label(self) -> Any: ...
    @property
    def messages(self) -> Sequence[Mapping[str, Any]]: ...


def public_metadata(row: Row, dataset: Dataset) -> dict[str, Any]:
    """The row's metadata without its private columns. The row is not changed."""
    return split_metadata(row, dataset)[0]


def split_metadata(row: Row, dataset: Dataset) -> tuple[dict[str, Any], list[str]]:
    """The public metadata, and the dotted path of each column that was left out."""
    sieve = _Sieve(row, dataset)
    return dict(sieve.pairs(row.metadata.items(), ())), list(sieve.left_out)


def place_of(path: str) -> Place:
    """As the dataset's reader does, this overlooks case, and takes a space for an underscore."""
    return tuple(part.strip().lower().replace(" ", "_") for part in path.split("."))


def is_private_name(name: str) -> bool:
    words = words_of(name)
    return bool((_ANY_WORD.search(words) or _LAST_WORD.search(words)) and not _ABOUT.search(words))


def value_in(text: str) -> Any:
    """The list or mapping that a text holds, as JSON or as Python prints it. Else the text."""
    if not _OPENS_A_VALUE.match(text):
        return text
    try:
        value = json.loads(text, strict=False)
    except ValueError:
        try:
            with warnings.catch_warnings(action="ignore"):  # Such as of an unknown escape.
                value = ast.literal_eval(text.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError):
            return text
    return value_in(value) if isinstance(value, str) else value


class _Sieve:
    def __init__(self, row: Row, dataset: Dataset) -> None:
        self._row = row
        self._private = {place_of(p) for p in (*dataset.private_columns, dataset.label_key) if p}
        self._public = set(map(place_of, dataset.public_columns))
        self._label = _as_text(row.label)
        self.left_out: dict[str, None] = {}
        self._removals = 0

    def pairs(
        self, pairs: Iterable[Any], above: tuple[str, ...], *, is_private: bool = False
    ) -> list[tuple[Any, Any]]:
        """`is_private` says that what holds them is private, but for some `public_columns`."""
        kept = []
        for key, value in pairs:
            path = (*above, str(key))
            place = place_of(dotted := ".".join(path))
            try:
                hides = place not in self._public and (
                    is_private or self._is_private(place, str(key), value)
                )
                if not hides or (_is_above(place, self._public) and _is_mapping(value)):
                    kept.append((key, self._sifted(value, path, is_private=hides)))
                    continue
            except RecursionError:
                pass  # What is too deep to look through may hold anything.
            self.left_out[dotted] = None
            self._removals += 1
        return kept

    def _sifted(self, value: Any, path: tuple[str, ...], *, is_private: bool = False) -> Any:
        if isinstance(value, str):
            if isinstance(inner := value_in(value), str):
                return value
            before = self._removals
            inner = self._sifted(inner, path, is_private=is_private)
            return value if self._removals == before else _as_text(inner)
        if isinstance(value, dict):
            is_named = _is_above(place_of(".".join(path)), self._private)
            if _is_schema(value) and not (is_private or is_named):
                return value
            return dict(self.pairs(value.items(), path, is_private=is_private))
        if _is_table_map(value):
            return list(map(list, self.pairs(value, path, is_private=is_private)))
        if isinstance(value, list | tuple):
            return [self._sifted(item, path) for item in value]
        return value

    def _is_private(self, place: Place, name: str, value: Any) -> bool:
        if any(place[: len(named)] == named for named in self._private) or is_private_name(name):
            return True
        value = value_in(value) if isinstance(value, str) else value
        return _holds_a_reply(value) or (
            not _OPTION.search(words_of(name)) and self._gives_the_label(value)
        )

    def _gives_the_label(self, value: Any) -> bool:
        """A copy of a long label, or a worked solution that marks the label as its answer."""
        label, text = self._label, _as_text(value)
        gives = label and (
            (len(label) >= _SHORTEST_COPY and (text == label or value == [self._row.label]))
            or (isinstance(value, str) and _marks(text, label))
        )
        return bool(gives) and not any(text in text_of(message) for message in self._row.messages)


def _as_text(value: Any) -> str:
    if isinstance(value, str | None):
        return (value or "").strip()
    return json.dumps(value, ensure_ascii=False, default=str)


def _marks(text: str, label: str) -> bool:
    _, marked, end = text.rpartition("####")
    return f"\\boxed{{{label}}}" in text or bool(marked and end.strip() == label)


def _is_above(place: Place, others: set[Place]) -> bool:
    return any(len(other) > len(place) and other[: len(place)] == place for other in others)


def _is_mapping(value: Any) -> bool:
    return isinstance(value_in(value) if isinstance(value, str) else value, dict)


def _is_table_map(value: Any) -> bool:
    """Parquet gives a map as a list of pairs."""
    return isinstance(value, list) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], str)
        for pair in value
    )


def _is_schema(value: dict[Any, Any]) -> bool:
    """A tool may have a parameter that is named `answer`, and would be broken without it."""
    return value.get("type") == "object" and isinstance(value.get("properties"), dict)


def _holds_a_reply(value: Any) -> bool:
    """A conversation that ends with the assistant's message is a worked solution."""
    last = value[-1] if isinstance(value, list) and value else None
    return isinstance(last, dict) and (last.get("role") or last.get("from")) in ("assistant", "gpt")
