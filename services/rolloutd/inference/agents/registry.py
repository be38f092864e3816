"""Loads the agent that a config names."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from rolloutd.chat import Chat, ChatFormat, TurnReader, checks
from rolloutd.config import Config
from rolloutd.config.loading import read_options
from rolloutd.config.task import Plugin, Task
from rolloutd.core.contexts import AgentContext
from rolloutd.inference.agents import multi_turn, shell, tool
from rolloutd.inference.agents.base import Agent, Bounds, Run
from rolloutd.inference.agents.held_folder import HeldFolder
from rolloutd.inference.agents.program.agent import Program
from rolloutd.inference.endpoint.notices import Notices
from rolloutd.model.files import ModelFiles
from rolloutd.plugins import lookup
from rolloutd.plugins.shell import shell_schemas
from rolloutd.plugins.tools import load_tools
from rolloutd.sandbox.specs import uses_sandbox
from rolloutd.system.aio import resolved

BUILT_IN = ("single_turn", "multi_turn", "tool", "shell", "program")

_MAX_TURNS = {"shell": 100, "program": 256}  # By default. Most programs bound their own turns.


async def single_turn(context: AgentContext) -> None:
    await context.generate()


def load_agent(
    task: Task, model: ModelFiles, config: Config, held: HeldFolder | None = None
) -> Agent:
    """Raises ValueError, also if the model's template cannot show what the agent will need."""
    plugin, folder = task.agent, config.folder
    held = held or HeldFolder(folder)
    own = {key: value for key, value in plugin.options.items() if key not in Bounds.model_fields}
    if plugin.name == "single_turn":
        own = {}  # So `Bounds` refuses any other option.
    shared = {key: value for key, value in plugin.options.items() if key not in own}
    defaults = {"max_turns": _MAX_TURNS[plugin.name]} if plugin.name in _MAX_TURNS else {}
    bounds, loaded = read_options(Bounds, defaults | shared), load_tools(task, config)
    # A tool's own schema comes after the one in `dataset.tools`, and so types its arguments.
    tools = [*task.dataset.tools, *loaded.schemas, *shell_schemas(task)]
    chat, reader = Chat(model, task.dataset), TurnReader(model, task.dataset, tools)
    run: Run
    resumable, takes_slot = True, plugin.name == "program"
    match plugin.name:
        case "single_turn":
            run = single_turn
        case "multi_turn":
            run = multi_turn.build(own, folder)
        case "tool":
            sees = model.vision.token_id is not None
            run = tool.build(own, loaded, reader, held, timeout_s=bounds.tool_timeout_s, sees=sees)
        case "shell":
            run = shell.build(own, task, reader, bounds.max_reply_tokens)
        case "program":
            if unused := sorted(shared.keys() & {"tool_timeout_s", "max_reply_tokens"}):
                raise ValueError(f"a program runs its own tools, so it takes no {unused[0]}")
            run = Program(own, task, held, config.inference.endpoint.advertised_host).run
        case _:
            run, resumable, takes_slot = _load_own(plugin, folder)
    if plugin.name == "tool" or shell_schemas(task):
        checks.check_tools_are_shown(chat, model)
        checks.check_calls_are_answered(chat, reader, model)
    elif plugin.name in ("multi_turn", "shell"):
        checks.check_turns_are_answered(chat, model)
    chat_format = ChatFormat(model, chat, reader, task.dataset.tools or tools)
    is_sandboxed = uses_sandbox(task) and plugin.name != "single_turn"
    takes_slot |= is_sandboxed or any(server.command for server in loaded.servers)
    return Agent(run, bounds, chat_format, resumable, takes_slot, Notices(task), is_sandboxed)


def _load_own(plugin: Plugin, folder: Path) -> tuple[Run, bool, bool]:
    """Also gives whether it is resumable, and whether it is a class."""
    found = lookup.find(plugin.name, folder, BUILT_IN)
    is_class = inspect.isclass(found)
    if not inspect.iscoroutinefunction(getattr(found, "run", None) if is_class else found):
        raise ValueError(f"'{plugin.name}' must be an async function, or a class with an async run")
    run = partial(_run_class, found) if is_class else found
    return run, getattr(found, "resumable", True), is_class


async def _run_class(cls: Callable[[], Any], context: AgentContext) -> None:
    agent = cls()
    try:
        await agent.run(context)
    finally:
        if hasattr(agent, "close"):
            await resolved(agent.close())
