"""The `multi_turn` agent: an environment replies to each turn, until it returns None."""

from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from rolloutd.contexts import AgentContext, EnvironmentContext
from rolloutd.plugins import lookup


def build(options: Mapping[str, Any], folder: Path) -> Callable[[AgentContext], Awaitable[None]]:
    if not isinstance(options.get("environment"), str):
        raise ValueError("options.environment must name a function, as module:function")
    environment = lookup.find(options["environment"], folder)

    async def run(context: AgentContext) -> None:
        messages, turns = list(context.group.messages), 0
        while (turn := await context.generate()).finish_reason == "stop":
            messages, turns = [*messages, {"role": "assistant", "content": turn.text}], turns + 1
            seen = EnvironmentContext(
                group=context.group, messages=messages, turn=turns, options=context.options
            )
            if (reply := await context.call(environment, seen)) is None:
                return
            await context.reply(reply)
            messages = messages + (
                [{"role": "user", "content": reply}] if isinstance(reply, str) else reply
            )

    return run
