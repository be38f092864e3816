"""Builds the judge that a config names."""

import pkgutil
from collections.abc import Callable
from pathlib import Path

import msgspec

from rolloutd.config.loading import read_options
from rolloutd.config.task import Judge
from rolloutd.core.group import Group
from rolloutd.plugins import lookup
from rolloutd.plugins.judges import own
from rolloutd.plugins.judges.base import BuiltIn, Place, Scorer
from rolloutd.plugins.judges.composite import COMPOSITE
from rolloutd.plugins.judges.results import Score

_SIMPLE = ("math", "choice", "exact", "regex", "code", "http", "llm", "agent", "script")
BUILT_IN = (*_SIMPLE, *COMPOSITE, "none")


def class_of(name: str) -> type[BuiltIn] | None:
    """None for the user's own judge. A process imports only the judges that it runs."""
    path = f"{__package__}.{name}:{name.title()}Judge"
    return pkgutil.resolve_name(path) if name in _SIMPLE else None


def assemble(
    judge: Judge,
    build_leaf: Callable[[Judge, Place, bool], Scorer],
    place: Place,
    accepts_timeout: bool = False,
) -> Scorer:
    """Joins the judges that have no parts, which `build_leaf` makes. Raises ValueError.

    `accepts_timeout` says that a judge, or one above it, has `on_timeout`.
    """
    accepts_timeout |= judge.on_timeout is not None
    inside = msgspec.structs.replace(place, in_a_sum=place.in_a_sum or judge.name == "weighted")

    def build_part(part: Judge) -> Scorer:
        limits = {key: getattr(part, key) or getattr(judge, key) for key in Judge.LIMITS}
        return assemble(part.model_copy(update=limits), build_leaf, inside, accepts_timeout)

    async def with_timeouts_scored(group: Group) -> list[Score]:
        scores = []
        for one in await scorer.score(group):
            scores.append(Score(judge.on_timeout, is_stand_in=True) if one.timed_out else one)
            scores[-1].parts["timed_out"] = float(one.timed_out)
        return scores

    if judge.is_none:
        return Scorer(_unjudged)
    if kind := COMPOSITE.get(judge.name):
        scorer = read_options(kind, judge.options).build(build_part)
    else:
        scorer = build_leaf(judge, place, accepts_timeout)
    return scorer if judge.on_timeout is None else Scorer(with_timeouts_scored, scorer.traits)


def build_judge(judge: Judge, folder: Path, place: Place | None = None) -> Scorer:
    """Makes a judge that runs in this process. Raises ValueError with the cause."""

    def build_leaf(leaf: Judge, place: Place, _: bool) -> Scorer:
        if kind := class_of(leaf.name):
            return read_options(kind, leaf.options).build(leaf, place)
        return own.build(lookup.find(leaf.name, folder, BUILT_IN), leaf, place)

    return assemble(judge, build_leaf, place or Place())


async def _unjudged(group: Group) -> list[Score]:
    return [Score(None) for _ in group.rollouts]
