"""The `regex` judge: 1 if the pattern is found. A group in it must also equal the label."""

import re
from collections.abc import Mapping
from typing import Any

from rolloutd.config.loading import read_options
from rolloutd.config.section import Section
from rolloutd.plugins.judges.base import Scorer, right_or_wrong
from rolloutd.plugins.judges.exact import equals


class Options(Section):
    pattern: re.Pattern[str]
    ignore_case: bool = False


def build(options: Mapping[str, Any]) -> Scorer:
    settings = read_options(Options, options)
    pattern = re.compile(settings.pattern.pattern, re.DOTALL | re.IGNORECASE * settings.ignore_case)

    def is_right(response: str, label: Any) -> bool:
        matches = list(pattern.finditer(response))
        if not matches or not pattern.groups:
            return bool(matches)
        return equals(matches[-1][1] or "", label, ignore_case=settings.ignore_case)

    return right_or_wrong(is_right)
