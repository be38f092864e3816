"""The `math` judge: 1 if the model's final answer equals the label, else 0."""

import re
from functools import partial
from typing import Any

from rolloutd.config.loading import read_options
from rolloutd.config.section import Section
from rolloutd.config.task import Judge
from rolloutd.plugins.judges import choice, formulas, labels
from rolloutd.plugins.judges.answers import final_answer
from rolloutd.plugins.judges.base import Scorer, right_or_wrong


class Options(Section):
    strict: bool = False


def build(judge: Judge) -> Scorer:
    return right_or_wrong(partial(is_correct, strict=read_options(Options, judge.options).strict))


def is_correct(answer: str, label: Any, *, strict: bool = False) -> bool:
    """Raises BadLabel for a label that no answer could equal."""
    accepted, given = labels.formulas(label), final_answer(answer, strict=strict)
    return bool(given) and any(
        formulas.equal(one, given) or (re.fullmatch("[A-J]", one) and choice.chosen(answer) == one)
        for one in accepted
    )
