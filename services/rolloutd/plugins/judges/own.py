"""The user's own judge: a function of a context, or a `compute_score` as verl calls it."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rolloutd.config.task import Judge
from rolloutd.contexts import GroupJudgeContext, JudgeContext
from rolloutd.data import Group, Rollout
from rolloutd.plugins.judges.base import BadResult, Score, Scorer, each_rollout, read_score


def build(function: Callable[..., Any], judge: Judge) -> Scorer:
    async def of_group(group: Group) -> list[Score]:
        results = await resolved(function(GroupJudgeContext(group=group, options=judge.options)))
        listed = isinstance(results, Iterable) and not isinstance(results, Mapping | str)
        scores = [read_score(result) for result in results] if listed else []
        if len(scores) != len(group.rollouts):
            raise BadResult(f"returned {results!r:.200}, not one result for each rollout")
        return scores

    async def of_rollout(rollout: Rollout, group: Group) -> Score:
        return read_score(await resolved(call(rollout, group)))

    if judge.scope == "group":
        return Scorer(of_group, needs_whole_group=True)
    call = _caller(function, judge.options)
    return each_rollout(of_rollout)


async def resolved(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


def _caller(
    function: Callable[..., Any], options: Mapping[str, Any]
) -> Callable[[Rollout, Group], Any]:
    parameters = inspect.signature(function).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    takes_any = inspect.Parameter.VAR_KEYWORD in kinds
    required = [
        name
        for name, p in parameters.items()
        if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD and name not in options
    ]

    def with_context(rollout: Rollout, group: Group) -> Any:
        return function(JudgeContext(rollout=rollout, group=group, options=options))

    def as_verl_does(rollout: Rollout, group: Group) -> Any:
        given = {
            "data_source": group.data_source,
            "solution_str": rollout.response,
            "ground_truth": group.label,
            "extra_info": group.metadata.get("extra_info") or {},
        }
        if given.keys() >= set(required):
            return function(
                **{k: v for k, v in given.items() if takes_any or k in parameters}, **options
            )
        if len(required) == 2:  # Other names for the response and the label.
            return function(rollout.response, group.label, **options)
        return function(*[*given.values()][: len(required)], **options)

    return as_verl_does if len(required) > 1 or "solution_str" in parameters else with_context
