"""Calls a `compute_score` as verl does."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

from rolloutd.core.group import Group, Rollout
from rolloutd.core.packing import NOT_SAMPLED
from rolloutd.plugins.judges.base import Score, Scorer, each_rollout, read_score
from rolloutd.plugins.judges.parameters import Parameters
from rolloutd.system.aio import resolved

_NAMES = ("data_source", "solution_str", "ground_truth", "extra_info")


def fits(parameters: Parameters) -> bool:
    return len(parameters.required) > 1 or "solution_str" in parameters.names


def build(function: Callable[..., Any], parameters: Parameters) -> Scorer:
    required, options = parameters.required, parameters.judge.options

    def arguments(*values: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if set(required) <= set(_NAMES):
            return (), parameters.taken_of(dict(zip(_NAMES, values, strict=True))) | options
        # Two parameters of other names are the response and the label.
        return values[1:3] if len(required) == 2 else values[: len(required)], options

    async def judge(rollout: Rollout, group: Group) -> Score:
        extra_info = group.metadata.get("extra_info") or {}
        if isinstance(extra_info, dict):
            extra_info = extra_info | {"num_turns": _turns(rollout)}
        args, kwargs = arguments(group.data_source, rollout.response, group.label, extra_info)
        return read_score(await resolved(function(*args, **kwargs)), rollout)

    args, kwargs = arguments(*_NAMES)
    rule = f"a verl compute_score gets {', '.join(_NAMES)} and the judge's options"
    parameters.check(rule, *args, **kwargs)
    return each_rollout(judge)


def _turns(rollout: Rollout) -> int:
    """verl counts each prompt, each turn of the model, and each round of replies to it."""
    sampled = (one.response_model_steps != NOT_SAMPLED for one in rollout.sequences)
    return sum(1 + len(list(groupby(own.tolist()))) for own in sampled)
