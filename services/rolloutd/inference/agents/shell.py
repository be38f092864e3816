"""The `shell` agent: runs the model's commands in the rollout's sandbox, until it gives none."""

import asyncio
import re
from collections.abc import Mapping
from typing import Any

from rolloutd.chat import TurnReader
from rolloutd.config.loading import read_options
from rolloutd.config.task import Task
from rolloutd.core.sandbox import CommandResult
from rolloutd.errors import ToolError
from rolloutd.inference.agents.base import Run
from rolloutd.inference.agents.session import Session
from rolloutd.inference.agents.tool import Answer, counted, replies_to
from rolloutd.plugins.shell import Options
from rolloutd.sandbox.harbor_task import harbor_task_of
from rolloutd.sandbox.specs import settings_for

_TIMEOUT_S = 1800
_CHARACTERS_A_TOKEN = 2  # Few enough that the end of an output is seldom cut off after all.
_FENCE = re.compile(r"^[ \t]*(`{3,})(?:bash|sh|shell)[ \t]*\n(.*?)^[ \t]*\1", re.M | re.S)


def build(options: Mapping[str, Any], task: Task, reader: TurnReader, reply_tokens: int) -> Run:
    settings = read_options(Options, options)
    if (sandbox := task.sandbox) is None:
        raise ValueError("the shell agent runs only in a sandbox; remove sandbox: false")

    async def run(context: Session) -> None:
        harbor = None
        if task.dataset.is_harbor:
            harbor = await asyncio.to_thread(harbor_task_of, task, context.group.metadata)
        left_s = settings.timeout_s or (harbor and harbor.agent_timeout_s) or _TIMEOUT_S
        each_s = task.agent.options.get("tool_timeout_s") or settings_for(sandbox, harbor).timeout_s

        async def answer(place: int, name: str, arguments: Any) -> str:
            nonlocal left_s
            if place >= (limit := settings.max_calls_per_turn):
                raise ToolError(f"this command was not run, as a turn may give only {limit}")
            if left_s <= 0:
                raise ToolError("the time is up")
            if isinstance(arguments, str):
                raise ToolError(f"a call must be {reader.call_shape}")
            if name != "bash":
                raise ToolError(f"no tool '{name}'; use bash")
            if not isinstance(command := arguments.get("command"), str):
                raise ToolError("command must be a string")
            limit_s = min(float(each_s), left_s)
            # Errors are to show among the output, in order.
            result = await context.sandbox.run(f"exec 2>&1; {command}", timeout_s=limit_s)
            left_s -= limit_s if result.timed_out else result.seconds
            return shown(result, limit_s, _CHARACTERS_A_TOKEN * reply_tokens)

        context.metadata |= {"tool_calls": 0, "tool_errors": 0}
        # The commands of the last turn run too, since the judge looks at the files.
        while (turn := await context.generate()).finish_reason == "stop":
            if settings.commands == "fenced":
                replies = await _replies_to_blocks(turn.message["content"], context, answer)
            else:
                replies = await replies_to(turn.message.get("tool_calls") or (), context, answer)
            if not replies:
                return
            if left_s <= 0:
                context.note_timeout()
                return
            await context.reply(replies)

    return run


async def _replies_to_blocks(text: str, context: Session, answer: Answer) -> list[dict[str, Any]]:
    blocks = enumerate({"command": found[2]} for found in _FENCE.finditer(text))
    texts = [await counted(context, answer(place, "bash", block)) for place, block in blocks]
    return [{"role": "user", "content": "\n\n".join(texts)}] if texts else []


def shown(result: CommandResult, limit_s: float, characters: int) -> str:
    """A long output loses its middle, as its end often matters most."""
    text, half = (result.stdout + result.stderr).rstrip(), characters // 2
    if (over := len(text) - 2 * half) > 0:
        text = f"{text[:half]}\n[{over} characters left out]\n{text[-half:]}"
    if result.timed_out:
        return f"[Killed after {limit_s:.0f} s]\n{text}".rstrip()
    if result.exit_code:
        return f"[Exit code {result.exit_code}]\n{text}".rstrip()
    return text or "[No output]"
