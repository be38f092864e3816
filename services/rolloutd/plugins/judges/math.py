"""The `math` judge: 1 if the model's final answer equals the label, else 0."""

import re
from typing import Any

from rolloutd.config.task import Judge
from rolloutd.plugins.judges import choice, labels
from rolloutd.plugins.judges.answers import final_answer
from rolloutd.plugins.judges.base import BuiltIn, Place, Scorer, each_rollout


class MathJudge(BuiltIn):
    strict: bool = False

    def build(self, judge: Judge, place: Place) -> Scorer:
        is_correct("1", "1")  # So that sympy loads now, and not on a call's clock.
        return each_rollout(lambda one, row: is_correct(one.answer, row.label, strict=self.strict))


def is_correct(answer: str, label: Any, *, strict: bool = False) -> bool:
    """Raises BadLabel for a label that no answer could equal."""
    from rolloutd.plugins.judges import formulas  # The service itself does without sympy.

    accepted, given = labels.formulas(label), final_answer(answer, strict=strict)
    return bool(given) and any(
        formulas.equal(one, given) or (re.fullmatch("[A-J]", one) and choice.chosen(answer) == one)
        for one in accepted
    )
