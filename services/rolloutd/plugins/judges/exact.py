"""The `exact` judge: 1 if the whole answer is the label, apart from white space around it."""

from typing import Any

from rolloutd.config.loading import read_options
from rolloutd.config.section import Section
from rolloutd.config.task import Judge
from rolloutd.plugins.judges import labels
from rolloutd.plugins.judges.base import Scorer, right_or_wrong


class Options(Section):
    ignore_case: bool = False


def build(judge: Judge) -> Scorer:
    settings = read_options(Options, judge.options)
    return right_or_wrong(lambda text, label: equals(text, label, ignore_case=settings.ignore_case))


def equals(text: str, label: Any, *, ignore_case: bool) -> bool:
    """A list of labels accepts any of them."""
    fold = str.casefold if ignore_case else str
    return fold(text.strip()) in map(fold, labels.texts(label))
