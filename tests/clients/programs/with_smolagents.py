"""smolagents: PROMPT"""

import json
import os
import sys
from pathlib import Path

import smolagents


@smolagents.tool
def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


model = smolagents.OpenAIServerModel("policy", api_base=os.environ["OPENAI_BASE_URL"])
answer = smolagents.ToolCallingAgent(tools=[add], model=model).run(sys.argv[1])
Path(os.environ["ROLLOUT_RESULT"]).write_text(json.dumps({"answer": str(answer)}))
