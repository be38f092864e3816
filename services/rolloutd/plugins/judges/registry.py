"""Builds the judge that a config names."""

import importlib
from pathlib import Path

from rolloutd.config.task import Judge
from rolloutd.data import Group
from rolloutd.plugins import lookup
from rolloutd.plugins.judges import own
from rolloutd.plugins.judges.base import Score, Scorer

_SIMPLE = ("math", "exact", "regex", "http")
_COMPOSITE = ("weighted", "by_source")


def build_judge(judge: Judge, folder: Path) -> Scorer:
    """Raises ValueError with the cause. It imports only what it needs: `math` takes a second."""
    if judge.is_none:
        return Scorer(_unjudged)
    if judge.name not in (*_SIMPLE, *_COMPOSITE):
        return own.build(lookup.find(judge.name, folder, (*_SIMPLE, *_COMPOSITE, "none")), judge)
    build = importlib.import_module(f"{__package__}.{judge.name}").build
    more = [lambda part: build_judge(part, folder)] if judge.name in _COMPOSITE else []
    scorer: Scorer = build(judge.options, *more)
    return scorer


async def _unjudged(group: Group) -> list[Score]:
    return [Score(None) for _ in group.rollouts]
