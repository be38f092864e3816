"""The one argument that a user's judge or filter takes. New fields may be added to each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rolloutd.data import Group, Rollout


@dataclass(frozen=True, kw_only=True)
class JudgeContext:
    """What a judge scores.

    Attributes:
        rollout: The finished answer.
        group: Its prompt, label and metadata. `group.rollouts` holds only this rollout.
        options: The judge's `options` from the config.
    """

    rollout: Rollout
    group: Group
    options: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class FilterContext:
    """What a filter keeps or rejects.

    Attributes:
        group: The whole group, with every rollout judged.
        options: The filter's `options` from the config.
    """

    group: Group
    options: Mapping[str, Any]
