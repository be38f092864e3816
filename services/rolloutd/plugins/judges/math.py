"""The `math` judge: 1 if the model's final answer equals the label, else 0."""

import re
from typing import Any

from rolloutd.config.task import Judge
from rolloutd.plugins.judges import choice, labels, units
from rolloutd.plugins.judges.answers import final_answer
from rolloutd.plugins.judges.base import BuiltIn, Place, Scorer, each_rollout


class MathJudge(BuiltIn):
    strict: bool = False

    def build(self, judge: Judge, place: Place) -> Scorer:
        is_correct("1", "1")  # So that sympy loads now, and not on a call's clock.
        return each_rollout(lambda one, row: is_correct(one.answer, row.label, strict=self.strict))


def is_correct(answer: str, label: Any, *, strict: bool = False) -> bool:
    """Raises BadLabel for a label that no answer could equal."""
    accepted = zip(labels.formulas(label), labels.texts(label), strict=True)
    given = final_answer(answer, strict=strict)
    return bool(given) and any(_matches(*one, given, answer) for one in accepted)


def _matches(wanted: str, label: str, given: str, answer: str) -> bool:
    """`wanted` and `given` are the formulas that the texts `label` and `answer` end in."""
    from rolloutd.plugins.judges import formulas  # The service itself does without sympy.

    right = units.stated(wanted, label)
    found = right and units.stated(given, answer)
    if right and found and units.differ(right.unit, found.unit):
        number = formulas.rational(found.value)
        value = None if number is None else units.converted(number, found.unit, right.unit)
        return value is not None and formulas.equal(right.value, str(value))
    if re.fullmatch("[A-J]", wanted) and choice.chosen(answer) == wanted:
        return True
    return formulas.equal(wanted, given)
