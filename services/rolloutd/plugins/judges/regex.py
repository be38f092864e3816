"""The `regex` judge: 1 if the model wrote the pattern. A group in it must also equal the label."""

import re

from rolloutd.core.group import Group, Rollout
from rolloutd.plugins.judges.base import evidence_of, has_replies
from rolloutd.plugins.judges.exact import ExactJudge
from rolloutd.plugins.judges.results import BadResult


class RegexJudge(ExactJudge):
    pattern: re.Pattern[str]

    def score(self, rollout: Rollout, group: Group) -> bool:
        """It reads the model's reasoning and calls too, but no reply to them."""
        text = (
            evidence_of(rollout, group).sampled_text if has_replies(rollout) else rollout.response
        )
        if text is None:
            raise BadResult("cannot tell the model's words from the replies to them")
        flags = re.DOTALL | re.IGNORECASE * self.ignore_case
        matches = list(re.finditer(self.pattern.pattern, text, flags))
        if matches and self.pattern.groups:
            return self.equals(matches[-1][1] or "", group.label)
        return bool(matches)
