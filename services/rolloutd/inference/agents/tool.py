"""The `tool` agent: runs the calls in each turn, until the model makes none."""

import json
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from rolloutd.chat import TurnReader
from rolloutd.chat.arguments import misfit
from rolloutd.chat.turn_gaps import plain_name
from rolloutd.config.loading import read_options
from rolloutd.config.section import Section
from rolloutd.core.contexts import AgentContext
from rolloutd.core.parts import has_image
from rolloutd.errors import ToolError
from rolloutd.plugins.tools import load_tools


class Options(Section):
    tools: tuple[str, ...]
    max_calls_per_turn: PositiveInt = 8


def build(
    options: Mapping[str, Any], folder: Path, reader: TurnReader, *, sees: bool
) -> Callable[[AgentContext], Awaitable[None]]:
    settings = read_options(Options, options)
    tools, limit = load_tools(settings.tools, folder), settings.max_calls_per_turn

    async def result_of(context: AgentContext, place: int, name: str, arguments: Any) -> Any:
        if place >= limit:
            raise ToolError(f"this call was not run, as a turn may make only {limit}")
        if isinstance(arguments, str):
            raise ToolError(f"a call must be {reader.call_shape}")
        if name not in tools:
            raise ToolError(f"no tool '{name}'; use {', '.join(tools)}")
        if problem := misfit(arguments, reader.parameters.get(name, {})):
            # Journals number their calls, and those of rolloutd 0.1.0 count this one.
            return await context.call(_refuse, problem)
        return await context.call(tools[name], **arguments)

    async def answer(context: AgentContext, place: int, call: Mapping[str, Any]) -> dict[str, Any]:
        """The model's mistakes and a tool's errors go back to the model, which can try again."""
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        context.metadata["tool_calls"] += 1
        try:
            result = await result_of(context, place, name, arguments)
        except ToolError as error:
            context.metadata["tool_errors"] += 1
            result = f"Error: {error}"
        is_content = isinstance(result, str) or (sees and has_image(result))
        return {
            "role": "tool",
            "name": plain_name(name),
            "tool_call_id": call["id"],
            "content": result if is_content else json.dumps(result, ensure_ascii=False),
        }

    async def run(context: AgentContext) -> None:
        context.metadata |= {"tool_calls": 0, "tool_errors": 0}
        while (turn := await context.generate()).finish_reason == "stop":
            if not (calls := turn.message.get("tool_calls")):
                return
            numbered = enumerate([] if turn.last else calls)
            await context.reply([await answer(context, place, call) for place, call in numbered])

    return run


async def _refuse(problem: str) -> None:
    raise TypeError(problem)
