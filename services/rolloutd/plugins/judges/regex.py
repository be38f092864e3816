"""The `regex` judge: 1 if the model wrote the pattern. A group in it must also equal the label."""

import re

from rolloutd.config.loading import read_options
from rolloutd.config.section import Section
from rolloutd.config.task import Judge
from rolloutd.core.group import Group, Rollout
from rolloutd.plugins.judges.base import Score, Scorer, each_rollout
from rolloutd.plugins.judges.exact import equals
from rolloutd.plugins.judges.sampled import sampled_text


class Options(Section):
    pattern: re.Pattern[str]
    ignore_case: bool = False


def build(judge: Judge) -> Scorer:
    settings = read_options(Options, judge.options)
    pattern = re.compile(settings.pattern.pattern, re.DOTALL | re.IGNORECASE * settings.ignore_case)

    async def score(rollout: Rollout, group: Group) -> Score:
        matches = list(pattern.finditer(sampled_text(rollout, group)))
        if not matches or not pattern.groups:
            return Score(float(bool(matches)))
        found = matches[-1][1] or ""
        return Score(float(equals(found, group.label, ignore_case=settings.ignore_case)))

    return each_rollout(score)
