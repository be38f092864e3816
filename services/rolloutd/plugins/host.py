"""The main loop of a plugin process. It answers one call at a time, on its standard streams."""

import asyncio
import math
import os
import signal
import sys
import traceback
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import IO, TypeVar

import msgspec
import numpy as np

from rolloutd.config.task import Judge, Plugin
from rolloutd.core.contexts import FilterContext
from rolloutd.core.group import Group, read_group
from rolloutd.errors import brief
from rolloutd.plugins import lookup, mixed_rewards
from rolloutd.plugins.judges.base import BadResult, Scorer
from rolloutd.plugins.judges.labels import BadLabel
from rolloutd.plugins.judges.registry import build_judge
from rolloutd.plugins.judges.sampled import GroupWithTurns
from rolloutd.plugins.protocol import HEADER, Call, Outcome, Setup, Spec, frame
from rolloutd.system.aio import resolved
from rolloutd.v1 import rollout_pb2

T = TypeVar("T")

Serve = Callable[[Group], Awaitable[Outcome]]


def main() -> None:
    # Keep the pipes to ourselves, so that a plugin's print() or input() cannot corrupt them.
    calls, outcomes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def answer(outcome: Outcome) -> None:
        if os.getpid() != own_pid:  # A second answer from a fork would pass for the next call's.
            os._exit(0)
        outcomes.write(frame(outcome))
        outcomes.flush()

    own_pid = os.getpid()
    setup, plugins, ready = _receive(calls, Setup), {}, Outcome()
    for spec in setup.specs:
        try:
            plugins[spec.kind, spec.task_name], scorer = load(spec, Path(setup.folder))
        except ValueError as error:
            return answer(Outcome(f"the {spec.kind} of task {spec.task_name}: {error}"))
        if scorer and scorer.needs_whole_group:
            ready.judged_whole.append(spec.task_name)
        if scorer and scorer.only_waits:
            ready.judged_remotely.append(spec.task_name)
    answer(ready)

    with asyncio.Runner() as runner:
        while True:
            call = _receive(calls, Call)
            # The service kills a call that overruns. If the service is frozen, this does.
            signal.alarm(math.ceil(setup.timeout_s) + 5)
            try:
                outcome = runner.get_loop().run_until_complete(
                    run(plugins[call.kind, call.task_name], call)
                )
            except BaseException as error:
                if os.getpid() != own_pid:
                    raise
                outcome = Outcome(f"raised {brief(error)}".encode(errors="replace").decode())
            signal.alarm(0)
            answer(outcome)


def load(spec: Spec, folder: Path) -> tuple[Serve, Scorer | None]:
    """Gives the function that answers a plugin's calls and, for a judge, the judge itself."""

    async def judge(group: Group) -> Outcome:
        return Outcome(scores=await scorer.score(group))

    async def keep(group: Group) -> Outcome:
        result = await resolved(function(FilterContext(group=group, options=plugin.options)))
        if not isinstance(result, bool | np.bool_):  # A forgotten `return` must not reject all.
            raise BadResult(f"returned {result!r:.200}, not True or False")
        return Outcome(keep=bool(result))

    if spec.kind == "judge":
        scorer = build_judge(Judge.model_validate(spec.plugin), folder, spec.columns)
        return judge, scorer
    plugin, built_in = Plugin.model_validate(spec.plugin), {"mixed_rewards": mixed_rewards.keep}
    function = built_in.get(plugin.name) or lookup.find(plugin.name, folder, [*built_in, "none"])
    return keep, None


async def run(serve: Serve, call: Call) -> Outcome:
    try:
        group = read_group(rollout_pb2.Group.FromString(call.group))
        if call.sampled_texts:
            group = GroupWithTurns(**vars(group), sampled_texts=call.sampled_texts)
        return await serve(group)
    except BadResult as error:
        text = str(error)
    except BadLabel as error:
        text = f"cannot score this row: {error}"
    except Exception as error:  # noqa: BLE001 - the error becomes the rollout's
        place = traceback.extract_tb(error.__traceback__)[-1]
        text = f"raised {brief(error)} ({place.filename}, line {place.lineno})"
    return Outcome(text.encode(errors="replace").decode())


def _receive(calls: IO[bytes], shape: type[T]) -> T:
    header = calls.read(HEADER.size)
    if not header:
        sys.exit()
    return msgspec.msgpack.decode(calls.read(*HEADER.unpack(header)), type=shape)


if __name__ == "__main__":
    main()
