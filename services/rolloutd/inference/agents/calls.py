"""An agent's `context.call`: runs a function once, and gives the same result in every replay.

Each finished call is one JSON entry in the rollout's journal, which is a stored format:

    {"call": N, "result": ...}    {"call": N, "error": TEXT}

Calls are numbered as they begin, since they may overlap and end in another order.
"""

import json
import logging
from collections.abc import Callable
from typing import Any

from rolloutd.errors import ToolError, brief
from rolloutd.inference.agents.isolation import isolated, leaves, with_place
from rolloutd.inference.agents.off_loop import call_off_loop
from rolloutd.inference.agents.registry import Agent
from rolloutd.inference.interrupt import Interrupted
from rolloutd.inference.rollouts.builder import RolloutBuilder
from rolloutd.inference.rollouts.generation import GroupContext

log = logging.getLogger(__name__)

_GRACE_S = 1.0  # How long an interrupt waits for a call. The next node makes it again.
_MAX_RESULT_BYTES = 24 << 20  # Room for an image as a data URI.


class Calls:
    def __init__(self, agent: Agent, group: GroupContext, builder: RolloutBuilder) -> None:
        self._agent, self._group, self._builder = agent, group, builder
        entries = map(json.loads, builder.journal)
        self._stored = {entry["call"]: entry for entry in entries if "call" in entry}
        self._count = 0
        self._is_closed = False

    async def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Raises `ToolError` if the function fails, and `Interrupted` if it cannot run here."""
        number, self._count = self._count, self._count + 1
        if (entry := self._stored.get(number)) is None:
            entry = {"call": number} | await self._run(function, args, kwargs)
            if not self._is_closed:
                self._builder.note(entry)
        if "error" in entry:
            raise ToolError(entry["error"])
        return entry["result"]

    def close(self) -> None:
        """From now on no function is started, and no result is stored."""
        self._is_closed = True

    async def _run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
        timeout_s = self._agent.bounds.tool_timeout_s
        if self._group.interrupt.is_set or self._is_closed:
            raise Interrupted

        async def result_as_json() -> str:
            return json.dumps(await call_off_loop(function, args, kwargs))

        async with isolated(result_as_json) as call, self._group.interrupt.cutting_short(_GRACE_S):
            outcome = await call.wait(timeout_s)
        if outcome is None:
            late = f"it did not finish within {timeout_s:g} s"
            self._log_once(function, TimeoutError(late))
            return {"error": late}
        if (error := next(leaves(outcome.error), None)) is not None:
            self._log_once(function, error)
            return {"error": brief(error)}
        if len(outcome.result) > _MAX_RESULT_BYTES:
            return {"error": f"its result is over the limit of {_MAX_RESULT_BYTES} bytes"}
        return {"result": json.loads(outcome.result)}  # Just as a replay will give it.

    def _log_once(self, function: Callable[..., Any], error: BaseException) -> None:
        """A model may make the same mistake in every rollout."""
        name = getattr(function, "__name__", type(function).__name__)
        if (kind := (name, type(error))) not in self._agent.logged_errors:
            self._agent.logged_errors.add(kind)
            log.warning(
                "task %s: a call of %s failed with %s. More of this kind are not logged.",
                self._group.task.name,
                name,
                with_place(error),
            )
