"""The `tool` agent: runs the calls in each turn, until the model makes none.

The model gets an error for a call that cannot be read, and for each past `max_calls_per_turn`.
"""

import copy
import functools
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from pydantic import PositiveInt

from rolloutd.chat import TurnReader
from rolloutd.chat.arguments import misfit
from rolloutd.chat.turn_gaps import plain_name
from rolloutd.config.loading import read_options
from rolloutd.config.section import Section
from rolloutd.core.contexts import AgentContext
from rolloutd.core.parts import has_image
from rolloutd.core.sandbox import Sandbox
from rolloutd.errors import ToolError
from rolloutd.inference.agents.base import Run
from rolloutd.inference.agents.held_folder import HeldFolder
from rolloutd.inference.agents.isolation import call_off_loop
from rolloutd.inference.agents.session import Session
from rolloutd.plugins.tools import Tools

if TYPE_CHECKING:
    from rolloutd.inference.agents.mcp_sessions import McpSession

Sessions = Mapping[str, "McpSession"]  # By the name of a tool.
Answer = Callable[[int, str, Any], Awaitable[Any]]  # From a call's place, name and arguments.


class Options(Section):
    tools: tuple[str | dict[str, Any], ...]
    max_calls_per_turn: PositiveInt = 8


def build(
    options: Mapping[str, Any],
    tools: Tools,
    reader: TurnReader,
    held: HeldFolder,
    *,
    timeout_s: float,
    sees: bool,
) -> Run:
    limit = read_options(Options, options).max_calls_per_turn
    servers = None
    if tools.servers:
        from rolloutd.inference.agents.mcp_sessions import Servers

        servers = Servers(tools.servers, held, timeout_s, sees=sees)

    async def result_of(
        context: AgentContext, sessions: Sessions, place: int, name: str, arguments: Any
    ) -> Any:
        if place >= limit:
            raise ToolError(f"this call was not run, as a turn may make only {limit}")
        if isinstance(arguments, str):
            raise ToolError(f"a call must be {reader.call_shape}")
        if name not in tools.functions and name not in sessions:
            raise ToolError(f"no tool '{name}'; use {', '.join(tools.names)}")
        if problem := misfit(arguments, reader.parameters.get(name, {})):
            # Stored journals number their calls, and they count this one.
            return await context.call(_refuse, problem)
        if name in sessions:
            return await sessions[name].call(name, arguments)
        function = tools.functions[name]
        if not function.context_name:
            return await context.call(function.call, **arguments)
        if function.context_name in arguments:
            raise ToolError(f"{name} has no parameter '{function.context_name}'")
        return await _call_with_context(context, function.call, function.context_name, arguments)

    async def run(context: Session) -> None:
        context.metadata |= {"tool_calls": 0, "tool_errors": 0}
        async with AsyncExitStack() as stack:
            sessions = await stack.enter_async_context(servers.sessions(context)) if servers else {}

            async def answer(place: int, name: str, arguments: Any) -> Any:
                result = await result_of(context, sessions, place, name, arguments)
                is_content = isinstance(result, str) or (sees and has_image(result))
                return result if is_content else json.dumps(result, ensure_ascii=False)

            while (turn := await context.generate()).finish_reason == "stop":
                if not (calls := turn.message.get("tool_calls")):
                    return
                await context.reply(await replies_to([] if turn.last else calls, context, answer))

    return run


async def replies_to(
    calls: Iterable[Mapping[str, Any]], context: AgentContext, answer: Answer
) -> list[dict[str, Any]]:
    replies = []
    for place, call in enumerate(calls):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        head = {"role": "tool", "name": plain_name(name), "tool_call_id": call["id"]}
        replies.append(head | {"content": await counted(context, answer(place, name, arguments))})
    return replies


async def counted(context: AgentContext, answer: Awaitable[Any]) -> Any:
    """The model's mistakes and a tool's errors go back to the model, which can try again."""
    context.metadata["tool_calls"] += 1
    try:
        return await answer
    except ToolError as error:
        context.metadata["tool_errors"] += 1
        return f"Error: {error}"


async def _refuse(problem: str) -> None:
    raise TypeError(problem)


class _ToolContext(AgentContext):
    """A replay does not run the tool, so it would miss any turn or call that the tool made."""

    def __init__(self, agents: AgentContext) -> None:
        self._agents = agents
        self.group, self.options, self.session_id = agents.group, agents.options, agents.session_id
        self.metadata = copy.deepcopy(agents.metadata)

    @property
    def workdir(self) -> Path:
        return self._agents.workdir

    @property
    def sandbox(self) -> Sandbox:
        return self._agents.sandbox

    async def generate(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError("a tool cannot use generate, reply or call; an agent of your own can")

    reply = call = ask = generate


async def _call_with_context(
    context: AgentContext, tool: Callable[..., Any], name: str, arguments: Mapping[str, Any]
) -> Any:
    """What the tool puts in `metadata` is stored with its result, and lost if it raises."""

    async def with_metadata() -> dict[str, Any]:
        own = _ToolContext(context)
        result = await call_off_loop(tool, (), {**arguments, name: own})
        changed = {"metadata": own.metadata} if own.metadata != context.metadata else {}
        return {"result": result, **changed}

    stored = await context.call(functools.wraps(tool)(with_metadata))
    context.metadata = stored.get("metadata", context.metadata)
    return stored["result"]
