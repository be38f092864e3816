"""Loads the agent that a config names."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from rolloutd.config.loading import read_options
from rolloutd.config.section import Seconds, Section
from rolloutd.config.task import Plugin
from rolloutd.contexts import AgentContext
from rolloutd.inference.agents import multi_turn, tool
from rolloutd.plugins import lookup
from rolloutd.plugins.judges.own import resolved

Run = Callable[[AgentContext], Awaitable[object]]


class Bounds(Section):
    """The options that every agent has."""

    max_turns: PositiveInt = 16
    tool_timeout_s: Seconds = 60
    max_reply_tokens: PositiveInt = 2048


@dataclass(frozen=True)
class Agent:
    run: Run
    bounds: Bounds
    resumable: bool = True


async def single_turn(context: AgentContext) -> None:
    await context.generate()


def load_agent(plugin: Plugin, folder: Path) -> Agent:
    """Raises ValueError with the cause."""
    shared = {key: value for key, value in plugin.options.items() if key in Bounds.model_fields}
    own = {key: value for key, value in plugin.options.items() if key not in shared}
    match plugin.name:
        case "single_turn":
            return Agent(single_turn, read_options(Bounds, plugin.options))
        case "multi_turn":
            return Agent(multi_turn.build(own, folder), read_options(Bounds, shared))
        case "tool":
            return Agent(tool.build(own, folder), read_options(Bounds, shared))
    found = lookup.find(plugin.name, folder, ("single_turn", "multi_turn", "tool"))
    if not inspect.iscoroutinefunction(
        getattr(found, "run", None) if inspect.isclass(found) else found
    ):
        raise ValueError(f"'{plugin.name}' must be an async function, or a class with an async run")
    run = _of_class(found) if inspect.isclass(found) else found
    return Agent(run, read_options(Bounds, shared), getattr(found, "resumable", True))


def _of_class(cls: Callable[[], Any]) -> Run:
    async def run(context: AgentContext) -> None:
        agent = cls()
        try:
            await agent.run(context)
        finally:
            if hasattr(agent, "close"):
                await resolved(agent.close())

    return run
