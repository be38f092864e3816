"""Fails an agent that has stopped taking steps."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rolloutd.inference.agents.base import AgentError
from rolloutd.inference.agents.isolation import Isolated, Returned
from rolloutd.inference.rollouts.recorder import Recorder


class Watchdog:
    """Counts only the time between steps, as a turn, a call and a program each have a bound."""

    def __init__(self, limit_s: float, recorder: Recorder) -> None:
        """The recorder knows of the turns that are awaited at the endpoint."""
        self._limit_s, self._recorder = limit_s, recorder
        self._open_steps, self._last_step_at = 0, time.monotonic()

    @contextmanager
    def step(self) -> Iterator[None]:
        self._open_steps += 1
        try:
            yield
        finally:
            self._open_steps, self._last_step_at = self._open_steps - 1, time.monotonic()

    async def wait_for(self, agent: Isolated) -> Returned:
        """Raises `AgentError` once the agent has been idle for the limit."""
        left_s = self._limit_s
        while (outcome := await agent.wait(left_s)) is None:
            idle_s = 0 if self._open_steps else time.monotonic() - self._last_step_at
            if (left_s := self._limit_s - min(idle_s, self._recorder.idle_s)) <= 0:
                raise AgentError(
                    f"the agent neither generated nor made a call for {self._limit_s:g} s, its "
                    f"stall_timeout_s ({agent.place})"
                )
        return outcome
