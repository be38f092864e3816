"""A loaded agent, and what it takes from its node."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import PositiveInt

from rolloutd.chat import ChatFormat
from rolloutd.config.section import Seconds, Section
from rolloutd.inference.agents.result_writes import Watcher
from rolloutd.inference.agents.slots import Slots
from rolloutd.inference.endpoint.frozen import FrozenModel
from rolloutd.inference.endpoint.notices import Notices
from rolloutd.inference.endpoint.server import Server

Run = Callable[[Any], Awaitable[object]]  # It takes a `Session`.


class AgentError(Exception):
    """The agent broke a rule, or its program failed. The message is the rollout's whole error."""


class Bounds(Section):
    """The options that every agent has."""

    max_turns: PositiveInt = 16
    tool_timeout_s: Seconds = 60
    max_reply_tokens: PositiveInt = 2048
    dropped_reasoning: Literal["keep", "follow_template"] = "keep"


@dataclass(frozen=True)
class Agent:
    run: Run
    bounds: Bounds
    chat_format: ChatFormat
    resumable: bool
    takes_slot: bool  # It counts for `inference.max_programs`.
    notices: Notices
    uses_sandbox: bool  # As far as the config tells.


@dataclass(frozen=True)
class Host:
    """What the rollouts of one service share."""

    server: Server
    slots: Slots
    frozen: Mapping[str, Mapping[str, FrozenModel]]  # By task and role.
    results: Watcher = field(default_factory=Watcher)

    @property
    def outages(self) -> dict[str, str]:
        """By task: the frozen role that its rollouts wait for."""
        models = ((task, one) for task, own in self.frozen.items() for one in own.values())
        return {task: one.outage for task, one in models if one.outage}

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        with closing(self.results):
            async with self.server.serving():
                yield
