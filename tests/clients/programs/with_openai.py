"""The `openai` SDK, which checks each reply and event against its own types: API PROMPT"""

import json
import os
import sys
from pathlib import Path

import openai

client = openai.OpenAI(base_url=os.environ["OPENAI_BASE_URL"], _strict_response_validation=True)
numbers = {"a": {"type": "integer"}, "b": {"type": "integer"}}
add = {"name": "add", "parameters": {"type": "object", "properties": numbers}, "strict": True}
api, prompt = sys.argv[1:]
messages = [{"role": "user", "content": prompt}]


def result_of(arguments):
    return str(sum(json.loads(arguments).values()))


def chat_completions():
    """The first turn is streamed."""
    asked = {"model": "policy", "tools": [{"type": "function", "function": add}]}
    usage = {"include_usage": True}
    with client.chat.completions.stream(messages=messages, stream_options=usage, **asked) as stream:
        first = stream.get_final_completion()
    assert first.choices[0].finish_reason == "tool_calls"
    messages.append(turn := first.choices[0].message)
    for call in turn.tool_calls:
        result = result_of(call.function.arguments)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    last = client.chat.completions.create(messages=messages, **asked)
    tokens = first.usage.completion_tokens + last.usage.completion_tokens
    return turn.reasoning_content, last.choices[0].message.content, tokens


def responses():
    asked = {"model": "policy", "tools": [{"type": "function", **add}]}
    with client.responses.stream(input=messages, **asked) as stream:
        first = stream.get_final_response()
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": result_of(c.arguments)}
        for c in first.output
        if c.type == "function_call"
    ]
    last = client.responses.create(input=results, previous_response_id=first.id, **asked)
    tokens = first.usage.output_tokens + last.usage.output_tokens
    return first.output[0].content[0].text, last.output_text, tokens


assert len(client.models.list().data) == 1
try:
    client.chat.completions.create(model="m", messages=[{"role": "user", "content": "x" * 40_000}])
except openai.BadRequestError as error:
    refusal = error.code
reasoning, answer, tokens = {"chat": chat_completions, "responses": responses}[api]()
seen = {"reasoning": reasoning, "answer": answer, "tokens": tokens, "refusal": refusal}
Path(os.environ["ROLLOUT_RESULT"]).write_text(json.dumps(seen))
