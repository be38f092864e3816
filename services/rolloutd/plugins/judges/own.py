"""The user's own judge. A function that could never be called is refused when it is loaded."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rolloutd.config.task import Judge
from rolloutd.core.contexts import GroupJudgeContext, JudgeContext
from rolloutd.core.group import Group, Rollout
from rolloutd.core.sandbox import NO_SANDBOX, Sandbox
from rolloutd.plugins.judges.base import Place, Scorer, each_rollout, evidence_of, whole_group
from rolloutd.plugins.judges.other_trainers import Parameters, for_its_trainer
from rolloutd.sandbox.remote import borrowed


def build(function: Callable[..., Any], judge: Judge, place: Place) -> Scorer:
    def of_group(group: Group) -> Any:
        workdirs, sandboxes = zip(*(_left_by(one, group) for one in group.rollouts), strict=True)
        context = GroupJudgeContext(
            group=group, options=judge.options, workdirs=workdirs, sandboxes=sandboxes
        )
        return function(context)

    def of_rollout(rollout: Rollout, group: Group) -> Any:
        workdir, sandbox = _left_by(rollout, group)
        context = JudgeContext(
            rollout=rollout, group=group, options=judge.options, workdir=workdir, sandbox=sandbox
        )
        return function(context)

    parameters = Parameters(function, judge)
    if not (scorer := for_its_trainer(function, parameters, place)):
        parameters.check(f"a judge with scope: {judge.scope} gets one argument, its context", None)
        scorer = whole_group(of_group) if judge.scope == "group" else each_rollout(of_rollout)
    callees = function, inspect.unwrap(function), type(function).__call__
    scorer.traits.is_async = any(map(inspect.iscoroutinefunction, callees))
    return scorer


def _left_by(rollout: Rollout, group: Group) -> tuple[Path | None, Sandbox]:
    known = evidence_of(rollout, group)
    workdir = Path(known.workdir) if known.workdir else None
    return workdir, borrowed(known.sandbox) if known.sandbox else NO_SANDBOX
