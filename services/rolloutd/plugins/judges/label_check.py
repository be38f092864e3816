"""Reads a row's label as the task's built-in judges will, without any answer to score."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rolloutd.config.loading import read_options
from rolloutd.config.task import Judge
from rolloutd.core.group import to_json
from rolloutd.plugins.judges import labels
from rolloutd.plugins.judges.code.suite import read_suite
from rolloutd.plugins.judges.composite import COMPOSITE
from rolloutd.plugins.judges.regex import RegexJudge
from rolloutd.plugins.judges.results import BadResult

_READERS: dict[str, Callable[[Any], list[str]]] = {
    "math": labels.formulas,
    "choice": labels.letters,
    "exact": labels.texts,
    "regex": labels.texts,
}


class LabelCheck:
    def __init__(self, judge: Judge) -> None:
        # By name, the judges that get the label of a row from a source. It raises BadResult.
        self.judges: Callable[[str], dict[str, Judge]] = functools.cache(
            lambda source: {one.name: one for one in _label_users(judge, source)}
        )

    def read(
        self, label: Any, data_source: str, metadata: Mapping[str, Any], messages: Sequence[Any]
    ) -> dict[str, list[str] | None]:
        """By the name of each judge that gets the row: the answers that it accepts, if known.

        Raises ValueError, with words that can follow "the judge", if no answer could score.
        """
        label = json.loads(to_json(label, default=str) or "null")  # As a group stores it.
        try:
            names = self.judges(data_source)
            if "code" in names:
                read_suite(label, metadata, messages)
            return {name: _READERS[name](label) if name in _READERS else None for name in names}
        except labels.BadLabel as error:
            raise ValueError(f"cannot read it: {error}") from None
        except BadResult as error:
            raise ValueError(str(error)) from None


def _label_users(judge: Judge, data_source: str) -> Iterator[Judge]:
    if kind := COMPOSITE.get(judge.name):
        for part in read_options(kind, judge.options).judges_of(data_source):
            yield from _label_users(part, data_source)
    elif judge.name == "regex":
        yield from [judge] if read_options(RegexJudge, judge.options).pattern.groups else []
    elif judge.name not in ("agent", "script", "none"):  # These read nothing of the row's label.
        yield judge
