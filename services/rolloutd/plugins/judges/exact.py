"""The `exact` judge: 1 if the whole answer is the label, apart from white space around it."""

from typing import Any

from rolloutd.core.group import Group, Rollout
from rolloutd.plugins.judges import labels
from rolloutd.plugins.judges.base import BuiltIn


class ExactJudge(BuiltIn):
    ignore_case: bool = False

    def score(self, rollout: Rollout, group: Group) -> bool:
        return self.equals(rollout.answer, group.label)

    def equals(self, text: str, label: Any) -> bool:
        fold = str.casefold if self.ignore_case else str
        return fold(text.strip()) in map(fold, labels.texts(label))
