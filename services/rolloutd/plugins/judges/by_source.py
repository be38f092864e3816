"""The `by_source` judge: chooses another judge by each row's `data_source`."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from rolloutd.config.loading import read_options
from rolloutd.config.section import Section
from rolloutd.config.task import Judge
from rolloutd.core.group import Group
from rolloutd.plugins.judges.base import BadResult, Score, Scorer

T = TypeVar("T")


class Options(Section):
    sources: dict[str, Judge]
    default: Judge | None = None


def build(judge: Judge, build_part: Callable[[Judge], Scorer]) -> Scorer:
    scorers = {source: build_part(part) for source, part in judges(judge.options).items()}

    async def score(group: Group) -> list[Score]:
        return await choose(scorers, group.data_source).score(group)

    return Scorer(score)


def judges(options: Mapping[str, Any]) -> dict[str | None, Judge]:
    """By data source. The default is under None."""
    settings = read_options(Options, options)
    by_source: dict[str | None, Judge] = dict(settings.sources.items())
    if options.get("default") and settings.default:
        by_source[None] = settings.default
    return by_source


def choose(by_source: Mapping[str | None, T], data_source: str) -> T:
    if (chosen := by_source.get(data_source, by_source.get(None))) is not None:
        return chosen
    raise BadResult(
        f"has no judge for the data_source {data_source!r:.100}, and no default; it has "
        f"{', '.join(map(str, by_source))}"
    )
