"""The `tool` agent: runs the calls in each turn, until the model makes none."""

import inspect
import json
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from rolloutd.config.loading import read_options
from rolloutd.config.section import Section
from rolloutd.contexts import AgentContext
from rolloutd.errors import ToolError
from rolloutd.inference.agents.tool_calls import ToolCall, parse_tool_calls
from rolloutd.plugins.tools import load_tools


class Options(Section):
    tools: tuple[str, ...]
    max_calls_per_turn: PositiveInt = 8


def build(options: Mapping[str, Any], folder: Path) -> Callable[[AgentContext], Awaitable[None]]:
    settings = read_options(Options, options)
    tools = load_tools(settings.tools, folder)

    async def answer(context: AgentContext, call: ToolCall) -> str:
        """The model's mistakes and a tool's errors go back to the model, which can try again."""
        try:
            if call.problem or call.name not in tools:
                raise ToolError(call.problem or f"no tool '{call.name}'; use {', '.join(tools)}")
            function = tools[call.name]
            result = await context.call(function, **_arguments(call, function))
        except ToolError as error:
            context.metadata["tool_errors"] += 1
            return f"Error: {error}"
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)

    async def run(context: AgentContext) -> None:
        context.metadata |= {"tool_calls": 0, "tool_errors": 0}
        while (turn := await context.generate()).finish_reason == "stop":
            calls = parse_tool_calls(turn.text)[: settings.max_calls_per_turn]
            if not calls:
                return
            replies = []
            for call in [] if turn.last else calls:
                context.metadata["tool_calls"] += 1
                call_id = f"call{context.metadata['tool_calls']:05}"  # Mistral wants 9 characters.
                content = await answer(context, call)
                replies.append(
                    {"role": "tool", "name": call.name, "tool_call_id": call_id, "content": content}
                )
            await context.reply(replies)

    return run


def _arguments(call: ToolCall, function: Callable[..., Any]) -> dict[str, Any]:
    """Some formats give every argument as text, so the function's type hints must decide."""
    parameters, arguments = inspect.signature(function).parameters, dict(call.arguments)
    for name, text in call.arguments.items() if call.untyped else ():
        if name in parameters and parameters[name].annotation not in (str, "str", str | None):
            try:
                arguments[name] = json.loads(text)
            except ValueError:
                continue  # It stays text.
    return arguments
