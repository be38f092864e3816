"""An agent whose turns, replies and tool times are drawn from lognormal distributions."""

import asyncio
import random
from collections.abc import Sequence

from rolloutd import AgentContext

MAX_REPLY_TOKENS = 8_000


async def run(context: AgentContext) -> None:
    """Each option is a median and a sigma. The same rollout always draws the same numbers."""
    numbers = random.Random(context.session_id)

    def draw(option: Sequence[float]) -> float:
        return option[0] * numbers.lognormvariate(0, option[1])

    for _ in range(round(draw(context.options["turns"])) - 1):
        if (await context.generate()).last:
            return
        await context.call(asyncio.sleep, draw(context.options["tool_s"]))
        tokens = min(round(draw(context.options["reply_tokens"])), MAX_REPLY_TOKENS)
        await context.reply("w7 " * tokens)
    await context.generate()
