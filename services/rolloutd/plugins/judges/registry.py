"""Builds the judge that a config names."""

import importlib
from pathlib import Path

from rolloutd.config.task import Judge
from rolloutd.core.group import Group
from rolloutd.plugins import lookup
from rolloutd.plugins.judges import own
from rolloutd.plugins.judges.base import Columns, Score, Scorer

_SIMPLE = ("math", "choice", "exact", "regex", "http", "agent")
_COMPOSITE = ("weighted", "by_source")
BUILT_IN = (*_SIMPLE, *_COMPOSITE, "none")


def build_judge(
    judge: Judge, folder: Path, columns: Columns | None = None, *, in_a_sum: bool = False
) -> Scorer:
    """Raises ValueError with the cause. Judges are imported on demand: `math` takes a second."""

    def build_part(part: Judge) -> Scorer:
        return build_judge(part, folder, columns, in_a_sum=in_a_sum or judge.name == "weighted")

    if judge.is_none:
        return Scorer(_unjudged)
    if judge.name not in BUILT_IN:
        function = lookup.find(judge.name, folder, BUILT_IN)
        return own.build(function, judge, columns or Columns(), in_a_sum=in_a_sum)
    build = importlib.import_module(f"{__package__}.{judge.name}").build
    scorer: Scorer = build(judge.options, *[build_part] * (judge.name in _COMPOSITE))
    return scorer


async def _unjudged(group: Group) -> list[Score]:
    return [Score(None) for _ in group.rollouts]
