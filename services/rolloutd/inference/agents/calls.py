"""An agent's `context.call`: runs a function once, and gives the same result in every replay.

Each finished call is one JSON entry in the rollout's journal, which is a stored format:

    {"call": N, "result": ...}    {"call": N, "error": TEXT}

Calls are numbered as they begin, since they may overlap and end in another order. A call that used
the sandbox also has its steps, under "sandbox", from which a new sandbox is rebuilt when needed.
"""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import msgspec

from rolloutd.errors import ToolError, Unavailable, brief
from rolloutd.inference.agents.base import Agent, AgentError
from rolloutd.inference.agents.isolation import call_off_loop, isolated, leaves, with_place
from rolloutd.inference.interrupt import Interrupted
from rolloutd.inference.rollouts import journal
from rolloutd.inference.rollouts.builder import RolloutBuilder
from rolloutd.inference.rollouts.generation import GroupContext
from rolloutd.inference.sandboxes.lazy import LazySandbox, Taken
from rolloutd.sandbox.steps import Other, Result, Run, Step

_GRACE_S = 1.0  # How long an interrupt waits for a call. The next node makes it again.
_SHORTEST_WAIT_S = 0.01
_MAX_RESULT_BYTES = 24 << 20  # Room for an image as a data URI.


class Recording:
    """The steps that one call takes in the sandbox, in the order in which they end."""

    def __init__(self, sandbox: LazySandbox) -> None:
        self._sandbox = sandbox
        self.steps: list[Taken] = []
        self.is_open = True

    async def take(self, step: Step) -> Result:
        await self._sandbox.running()
        if not self.is_open:
            raise RuntimeError("the call that was given this sandbox has ended")
        began = time.monotonic()
        try:
            result = await self._sandbox.take(step)
        except asyncio.CancelledError:  # It may have had effects until now.
            if isinstance(step, Run):
                step = msgspec.structs.replace(step, timeout_s=time.monotonic() - began)
            self.steps.append(Taken(step, None))
            raise
        self.steps.append(Taken(step, result.code))
        return result


recording: ContextVar[Recording] = ContextVar("recording")  # It is set only inside a call.


def record(kind: str, data: Any) -> None:
    """Inside a call, stores an effect that `LazySandbox.repeaters[kind]` has in a rebuild."""
    recording.get().steps.append(Taken(Other(kind, data), None))


class Calls:
    def __init__(
        self, agent: Agent, group: GroupContext, builder: RolloutBuilder, sandbox: LazySandbox
    ) -> None:
        self._agent, self._group, self._builder, self._sandbox = agent, group, builder, sandbox
        entries = journal.read(builder.journal)
        self._stored = {entry["call"]: entry for entry in entries if isinstance(entry, dict)}
        sandbox.earlier = [taken for entry in self._stored.values() for taken in _steps_of(entry)]
        self._count = 0
        self._is_closed = False

    async def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Raises `ToolError` if the function fails, and `Interrupted` if it cannot run here.

        An outage, and a failure of the sandbox, are raised as they are.
        """
        entry = await self._entry(partial(self._run, function, args, kwargs))
        if "error" in entry:
            raise ToolError(entry["error"])
        return entry["result"]

    async def take(self, step: Step) -> Result:
        """A step in the sandbox that is a call of its own. It has its own limit on time."""

        async def take(steps: Recording) -> dict[str, Any]:
            async with self._group.interrupt.cutting_short(_GRACE_S):
                result = await steps.take(step)
            return {"result": msgspec.to_builtins(result)}

        entry = await self._entry(take)
        if [taken.step for taken in _steps_of(entry)] != [step]:
            raise AgentError(
                "the agent used its sandbox otherwise than before its interruption. Put whatever "
                "is random inside context.call, or set resumable = False."
            )
        return msgspec.convert(entry["result"], Result)

    async def _entry(
        self, work: Callable[[Recording], Awaitable[dict[str, Any]]]
    ) -> dict[str, Any]:
        number, self._count = self._count, self._count + 1
        if entry := self._stored.get(number):
            return dict(entry)
        if self._group.interrupt.is_set or self._is_closed:
            raise Interrupted
        current = Recording(self._sandbox)
        try:
            entry = {"call": number} | await work(current)
        finally:
            current.is_open = False
        if self._sandbox.failure:
            raise self._sandbox.failure
        if current.steps:
            entry["sandbox"] = msgspec.to_builtins(current.steps)
        if not self._is_closed:
            self._builder.note(entry)
        return entry

    def close(self) -> None:
        """From now on no function is started, and no result is stored."""
        self._is_closed = True

    async def _run(
        self, function: Callable[..., Any], args: Any, kwargs: Any, steps: Recording
    ) -> dict[str, Any]:
        timeout_s, clock = self._agent.bounds.tool_timeout_s, self._sandbox.clock
        deadline, outcome = clock() + timeout_s, None

        async def result_as_json() -> str:
            recording.set(steps)
            return json.dumps(await call_off_loop(function, args, kwargs))

        async with isolated(result_as_json) as call, self._group.interrupt.cutting_short(_GRACE_S):
            while outcome is None and (left_s := deadline - clock()) > 0:
                outcome = await call.wait(max(left_s, _SHORTEST_WAIT_S))
        if outcome is None:
            late = f"it did not finish within {timeout_s:g} s"
            self._log_once(function, TimeoutError(late))
            return {"error": late}
        if (error := next(leaves(outcome.error), None)) is not None:
            if isinstance(error, Unavailable):
                raise error
            self._log_once(function, error)
            return {"error": brief(error)}
        if len(outcome.result) > _MAX_RESULT_BYTES:
            return {"error": f"its result is over the limit of {_MAX_RESULT_BYTES} bytes"}
        return {"result": json.loads(outcome.result)}  # Just as a replay will give it.

    def _log_once(self, function: Callable[..., Any], error: BaseException) -> None:
        """A model may make the same mistake in every rollout."""
        name = getattr(function, "__name__", type(function).__name__)
        text = f"a call of {name} failed with {with_place(error)}"
        self._agent.notices.log_once(f"{name} {type(error)}", text)


def _steps_of(entry: dict[str, Any]) -> list[Taken]:
    return msgspec.convert(entry.get("sandbox", []), list[Taken])
