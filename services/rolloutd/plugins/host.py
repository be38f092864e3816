"""The main loop of a plugin process. It answers one call at a time, on its standard streams."""

import asyncio
import inspect
import math
import os
import signal
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import IO, Any, TypeVar

import msgspec
import numpy as np

from rolloutd.contexts import FilterContext, JudgeContext
from rolloutd.data import read_group
from rolloutd.errors import brief
from rolloutd.plugins import lookup
from rolloutd.plugins.protocol import HEADER, Call, Outcome, Setup, Spec, frame
from rolloutd.v1 import rollout_pb2

T = TypeVar("T")


def main() -> None:
    # Keep the pipes to ourselves, so that a plugin's print() or input() cannot corrupt them.
    calls, outcomes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def answer(outcome: Outcome) -> None:
        outcomes.write(frame(outcome))
        outcomes.flush()

    setup = _receive(calls, Setup)
    sys.path.insert(0, setup.folder)
    plugins = {}
    for spec in setup.specs:
        try:
            plugins[spec.kind, spec.task_name] = spec, lookup.find(spec.kind, spec.name)
        except Exception as error:  # noqa: BLE001 - importing the user's code can raise anything
            what = f"the {spec.kind} '{spec.name}'"
            return answer(Outcome(f"task {spec.task_name}: cannot load {what}: {brief(error)}"))
    answer(Outcome())

    with asyncio.Runner() as runner:
        while True:
            call = _receive(calls, Call)
            # The service kills a call that overruns. If the service is gone, this does.
            signal.alarm(math.ceil(setup.timeout_s) + 5)
            outcome = _run(*plugins[call.kind, call.task_name], call, runner)
            signal.alarm(0)
            answer(outcome)


def _receive(calls: IO[bytes], shape: type[T]) -> T:
    header = calls.read(HEADER.size)
    if not header:
        sys.exit()
    return msgspec.msgpack.decode(calls.read(*HEADER.unpack(header)), type=shape)


def _run(spec: Spec, function: Callable[[Any], Any], call: Call, runner: asyncio.Runner) -> Outcome:
    group = read_group(rollout_pb2.Group.FromString(call.group))
    context = (
        JudgeContext(rollout=group.rollouts[0], group=group, options=spec.options)
        if spec.kind == "judge"
        else FilterContext(group=group, options=spec.options)
    )
    try:
        result = function(context)
        if inspect.iscoroutine(result):
            result = runner.run(result)
    except Exception as error:  # noqa: BLE001 - the error becomes the rollout's
        place = traceback.extract_tb(error.__traceback__)[-1]
        text = f"raised {brief(error)} ({place.filename}, line {place.lineno})"
        return Outcome(text.encode(errors="replace").decode())
    return _score(result) if spec.kind == "judge" else _verdict(result)


def _score(result: Any) -> Outcome:
    numbers = dict(result) if isinstance(result, Mapping) else {"reward": result}
    if "reward" not in numbers or not all(map(_is_finite, numbers.values())):
        wanted = "a finite number, or a mapping of such with the key 'reward'"
        return Outcome(f"returned {result!r:.200}, not {wanted}")
    reward = float(numbers.pop("reward"))
    return Outcome(reward=reward, parts={str(name): float(part) for name, part in numbers.items()})


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float | np.number | np.bool_) and math.isfinite(value)


def _verdict(result: Any) -> Outcome:
    if not isinstance(result, bool | np.bool_):  # A forgotten `return` must not reject everything.
        return Outcome(f"returned {result!r:.200}, not True or False")
    return Outcome(keep=bool(result))


if __name__ == "__main__":
    main()
