"""The `anthropic` SDK, which checks each reply and event against its own types: PROMPT"""

import json
import os
import sys
from pathlib import Path

import anthropic

url = os.environ["ANTHROPIC_BASE_URL"]
client = anthropic.Anthropic(base_url=url, _strict_response_validation=True)
numbers = {"a": {"type": "integer"}, "b": {"type": "integer"}}
add = {"name": "add", "input_schema": {"type": "object", "properties": numbers}}
messages = [{"role": "user", "content": sys.argv[1]}]
asked = {"model": "policy", "system": "Be brief.", "tools": [add]}

assert len(client.models.list().data) == 1
try:
    client.messages.create(
        model="m", max_tokens=9, messages=[{"role": "user", "content": "x" * 40_000}]
    )
except anthropic.BadRequestError as error:
    refusal = error.body["error"]["message"].partition(":")[0]

with client.messages.stream(messages=messages, max_tokens=500, **asked) as stream:
    first = stream.get_final_message()
assert first.stop_reason == "tool_use"
results = [
    {"type": "tool_result", "tool_use_id": block.id, "content": str(sum(block.input.values()))}
    for block in first.content
    if block.type == "tool_use"
]
messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
counted = client.messages.count_tokens(messages=messages, **asked).input_tokens
last = client.messages.create(messages=messages, max_tokens=500, **asked)
assert (last.stop_reason, last.usage.input_tokens) == ("end_turn", counted)

seen = {
    "reasoning": first.content[0].thinking,
    "answer": last.content[0].text,
    "tokens": first.usage.output_tokens + last.usage.output_tokens,
    "refusal": refusal,
}
Path(os.environ["ROLLOUT_RESULT"]).write_text(json.dumps(seen))
