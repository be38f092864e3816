"""A judge is a plain function in a file beside the config."""

import re

import rolloutd


def one_right_word(context: rolloutd.JudgeContext) -> dict[str, float]:
    words = re.findall(r"\w+", context.rollout.response.lower())
    right = context.group.label in words
    wordiness = context.options["per_extra_word"] * max(0, len(words) - 1)
    return {"reward": right - wordiness, "right": right, "words": len(words)}
