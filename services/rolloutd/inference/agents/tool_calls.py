"""Finds tool calls in a turn, in the formats of common open models."""

import json
import re
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ToolCall:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    untyped: bool = False  # The format gives every argument as text.
    problem: str = ""  # Set if the call could not be read.


_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_FUNCTION = re.compile(r"<function=([^>]+)>(.*?)(?:</function>|\Z)", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_KEY_AND_VALUE = re.compile(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
# DeepSeek's markers have a full-width bar and a low block, here matched by "." for legibility.
_DEEPSEEK = re.compile(r"<.tool.call.begin.>(.*?)<.tool.sep.>(.*?)<.tool.call.end.>", re.DOTALL)
_UNREADABLE = ToolCall(problem='a call must be JSON, as in {"name": "f", "arguments": {"x": 1}}')


def parse_tool_calls(text: str) -> list[ToolCall]:
    text = text.rpartition("</think>")[2].strip()  # What the model only considers is not run.
    if bodies := _TAGGED.findall(text):
        return [call for body in bodies for call in _tagged(body.strip())]
    if "[TOOL_CALLS]" in text:
        return [call for body in text.split("[TOOL_CALLS]")[1:] for call in _mistral(body)]
    if found := _DEEPSEEK.findall(text):
        return [_deepseek(*parts) for parts in found]
    if found := _FUNCTION.findall(text):
        return [_function(*parts) for parts in found]
    if "<|python_tag|>" in text:
        return _from_json(text.partition("<|python_tag|>")[2])
    # Llama 3 may write a bare object. Any other JSON is an answer, and no call.
    return [call for call in _from_json(text) if not call.problem] if text.startswith("{") else []


def _tagged(body: str) -> list[ToolCall]:
    if found := _FUNCTION.findall(body):  # Qwen3-Coder.
        return [_function(*parts) for parts in found]
    if re.fullmatch(r"[\w.-]+", name := body.partition("<arg_key>")[0].strip()):  # GLM.
        return [ToolCall(name, dict(_KEY_AND_VALUE.findall(body)), untyped=True)]
    return _from_json(body)  # Hermes, Qwen 2.5 and Qwen3.


def _function(name: str, body: str) -> ToolCall:
    if body.lstrip().startswith("{"):
        return _named(name, body)
    return ToolCall(name.strip(), dict(_PARAMETER.findall(body)), untyped=True)


def _mistral(body: str) -> list[ToolCall]:
    name, marker, arguments = body.partition("[ARGS]")
    return [_named(name.partition("[CALL_ID]")[0], arguments)] if marker else _from_json(body)


def _deepseek(before: str, after: str) -> ToolCall:
    if before != "function":
        return _named(before, after)
    name, _, fenced = after.partition("\n")
    return _named(name, fenced.strip().removeprefix("```json").removesuffix("```"))


def _from_json(text: str) -> list[ToolCall]:
    value, calls = _load(text), []
    for item in value if isinstance(value, list) else [value]:
        keys = [
            key for key in ("arguments", "parameters") if isinstance(item, dict) and key in item
        ]
        is_call = keys and isinstance(item.get("name"), str)
        calls.append(_named(item["name"], item[keys[0]]) if is_call else _UNREADABLE)
    return calls


def _named(name: str, arguments: Any) -> ToolCall:
    arguments = _load(arguments) if isinstance(arguments, str) else arguments
    return ToolCall(name.strip(), arguments) if isinstance(arguments, dict) else _UNREADABLE


def _load(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
