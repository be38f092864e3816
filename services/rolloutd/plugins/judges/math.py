"""The `math` judge: 1 if the model's final answer equals the label, else 0."""

import re
from typing import Any

from rolloutd.config.task import Judge
from rolloutd.plugins.judges import choice, labels, units
from rolloutd.plugins.judges.answers import final_answer
from rolloutd.plugins.judges.base import BuiltIn, Place, Scorer, each_rollout


class MathJudge(BuiltIn):
    strict: bool = False

    @classmethod
    def warm_up(cls) -> None:
        """So that sympy, its parser and Pint load now, and not on a call's clock."""
        is_correct("\\boxed{1 + x}", "x + 1")
        is_correct("100 cm", "1 m")

    def build(self, judge: Judge, place: Place) -> Scorer:
        return each_rollout(lambda one, row: is_correct(one.answer, row.label, strict=self.strict))


def is_correct(answer: str, label: Any, *, strict: bool = False) -> bool:
    """Raises BadLabel for a label that no answer could equal."""
    accepted = [(labels.formula(text), text) for text in labels.texts(label)]
    given = final_answer(answer, strict=strict)
    return bool(given) and any(_matches(*one, given, answer) for one in accepted)


def _matches(wanted: str, label: str, given: str, answer: str) -> bool:
    """`wanted` and `given` are the formulas that the texts `label` and `answer` end in."""
    from rolloutd.plugins.judges import formulas  # The service itself does without sympy.

    def is_same(right: units.Quantity, found: units.Quantity) -> bool:
        if right.unit == found.unit and not (right.is_sum or found.is_sum):
            return formulas.equal(wanted, given) or formulas.equal(right.value, found.value)
        number = formulas.rational(found.value)
        value = None if number is None else units.converted(number, found.unit, right.unit)
        return value is not None and formulas.equal(right.value, str(value))

    if (rights := units.quantities(wanted, label)) and (read := units.quantities(given, answer)):
        return any(is_same(rights[0], one) for one in read)
    if re.fullmatch("[A-J]", wanted) and choice.chosen(answer) == wanted:
        return True
    return formulas.equal(wanted, given)
