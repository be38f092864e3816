"""The `multi_turn` agent: an environment replies to each turn, until it returns None."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from rolloutd.core.contexts import AgentContext, EnvironmentContext
from rolloutd.core.nesting import MAX_DEPTH, is_too_deep
from rolloutd.inference.agents.base import Run
from rolloutd.inference.agents.isolation import call_off_loop
from rolloutd.plugins import lookup


def build(options: Mapping[str, Any], folder: Path) -> Run:
    if not isinstance(options.get("environment"), str):
        raise ValueError("options.environment must name a function, as module:function")
    environment = lookup.find(options["environment"], folder)

    async def step(seen: EnvironmentContext) -> dict[str, Any]:
        """The metadata is stored with the reply, since a replay does not call the environment."""
        reply = await call_off_loop(environment, [seen], {})
        if is_too_deep(seen.metadata):
            raise ValueError(f"the metadata is nested over {MAX_DEPTH} levels deep")
        return {"reply": reply, "metadata": seen.metadata}

    async def run(context: AgentContext) -> None:
        messages, turns = list(context.group.messages), 0
        while (turn := await context.generate()).finish_reason == "stop":
            messages, turns = [*messages, {"role": "assistant", "content": turn.text}], turns + 1
            seen = EnvironmentContext(
                group=context.group,
                messages=messages,
                turn=turns,
                options=context.options,
                metadata=deepcopy(context.metadata),
                sandbox=context.sandbox,
            )
            stored = await context.call(step, seen)
            reply, context.metadata = stored["reply"], stored["metadata"]
            if reply is None:
                return
            await context.reply(reply)
            added = [{"role": "user", "content": reply}] if isinstance(reply, str) else reply
            messages = [*messages, *added]

    return run
