"""Puts in words what the APIs' makers enforce while they decode.

Constrained decoding would give tokens that the model's own logprobs do not explain. So the model is
told, and is free to fail, as it is in all else that it learns.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rolloutd.chat import Message
from rolloutd.inference.endpoint.exchange import ChatRequest, Refusal

_FENCED = re.compile(r"```(?:json)?\n(.*)```", re.DOTALL | re.IGNORECASE)


def format_rule(schema: Mapping[str, Any] | None, description: str | None = None) -> str:
    """For `ChatRequest.format_rule`."""
    rule = "Give your final answer as JSON, with nothing around it."
    matching = f"It must match this schema: {json.dumps(schema, ensure_ascii=False)}"
    return " ".join(filter(None, (rule, description, matching if schema else "")))


def tool_rule(
    offered: Collection[str], *, required: bool, among: Sequence[str] = (), parallel: bool = True
) -> str:
    """For `ChatRequest.tool_rule`. Raises `Refusal` if the `offered` tools cannot meet it."""
    if unknown := [name for name in among if name not in offered]:
        raise Refusal(f"tool_choice names {unknown[0]!r:.100}, which is none of the functions")
    if required and not offered:
        raise Refusal("tool_choice requires a call, but the request offers no function")
    rules, names = [], " or ".join(among)
    if required:
        rules.append(
            f"In your next turn, you must call {f'the tool {names}' if among else 'a tool'}."
        )
    elif among:
        rules.append(f"In your next turn, call no tool but {names}.")
    if offered and not parallel:
        rules.append("Make at most one tool call in your next turn.")
    return " ".join(rules)


def with_rules(messages: Sequence[Message], request: ChatRequest) -> Sequence[Message]:
    """The rules go last, so that one that changes from turn to turn begins no new sequence.

    They join the last message, since some templates take no user's message after a tool's.
    """
    forbidding = "In your next turn, call no tool." if request.tools else ""
    rules = request.tool_rule if request.may_call else forbidding, request.format_rule
    if not (text := "\n".join(filter(None, rules))):
        return messages
    if not messages or messages[-1]["role"] == "assistant":
        return [*messages, {"role": "user", "content": text}]
    said, text = messages[-1]["content"], f"\n\n{text}"
    content = said + text if isinstance(said, str) else [*said, {"type": "text", "text": text}]
    return [*messages[:-1], {**messages[-1], "content": content}]


def unfenced(answer: str) -> str:
    """Models put JSON in a Markdown block, which a client's parser would refuse."""
    return block[1].strip() if (block := _FENCED.fullmatch(answer.strip())) else answer
