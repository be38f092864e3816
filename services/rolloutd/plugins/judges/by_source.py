"""The `by_source` judge: chooses another judge by each row's `data_source`."""

from collections.abc import Callable, Mapping
from typing import Any

from rolloutd.config.loading import read_options
from rolloutd.config.section import Section
from rolloutd.config.task import Judge
from rolloutd.data import Group
from rolloutd.plugins.judges.base import BadResult, Score, Scorer


class Options(Section):
    sources: dict[str, Judge]
    default: Judge | None = None


def build(options: Mapping[str, Any], build_part: Callable[[Judge], Scorer]) -> Scorer:
    settings = read_options(Options, options)
    scorers = {source: build_part(judge) for source, judge in settings.sources.items()}
    default = build_part(settings.default) if options.get("default") and settings.default else None

    async def score(group: Group) -> list[Score]:
        if scorer := scorers.get(group.data_source, default):
            return await scorer.score(group)
        raise BadResult(
            f"has no judge for the data_source {group.data_source!r:.100}, and no default; it has "
            f"{', '.join(scorers)}"
        )

    return Scorer(score, any(s and s.needs_whole_group for s in (*scorers.values(), default)))
