"""openai-agents: API STREAMED PROMPT"""

import asyncio
import json
import os
import sys
from pathlib import Path

import agents
from openai import AsyncOpenAI

api, streamed, prompt = sys.argv[1:]
agents.set_tracing_disabled(True)
agents.set_default_openai_api(api)
client = AsyncOpenAI(base_url=os.environ["OPENAI_BASE_URL"])
agents.set_default_openai_client(client, use_for_tracing=False)


@agents.function_tool
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


async def main():
    agent = agents.Agent(name="adder", instructions="Be brief.", model="policy", tools=[add])
    if streamed == "whole":
        return await agents.Runner.run(agent, prompt)
    result = agents.Runner.run_streamed(agent, prompt)
    async for _ in result.stream_events():
        pass
    return result


answer = asyncio.run(main()).final_output
Path(os.environ["ROLLOUT_RESULT"]).write_text(json.dumps({"answer": answer}))
