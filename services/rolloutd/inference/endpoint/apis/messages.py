"""Anthropic's Messages."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, Literal

from msgspec import Struct

from rolloutd.inference.endpoint.apis import base
from rolloutd.inference.endpoint.apis.base import Json
from rolloutd.inference.endpoint.apis.conversations import conversation
from rolloutd.inference.endpoint.apis.message_blocks import read_message
from rolloutd.inference.endpoint.exchange import ChatRequest, NoRoom, Refusal, Reply
from rolloutd.inference.endpoint.instructions import tool_rule

_NOT_HONOURED: base.NotHonoured = {
    "temperature": (),
    "top_p": (),
    "top_k": (),
    "thinking": (),
    "effort": (),
    "context_management": (),
}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
_TOOL_SEARCH = "tool_search_tool"  # Anthropic's own, which its servers run.
_SIGNATURE = "unsigned"  # Some clients drop a thinking block whose signature is empty.


class _Tool(Struct):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None  # Anthropic's own tools have none.
    input_examples: list[Json] | None = None
    defer_loading: bool | None = None

    @property
    def function(self) -> Json:
        examples = (
            json.dumps(self.input_examples, ensure_ascii=False) if self.input_examples else ""
        )
        notes = filter(None, (self.description, examples and f"Examples of its input: {examples}"))
        return base.function_tool(self.name, "\n".join(notes), self.input_schema)


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _OutputConfig(Struct):
    format: base.Format | None = None
    effort: Any = None


class _Body(Struct):
    messages: list[Any]
    model: str = ""
    system: base.Content = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    output_config: _OutputConfig | None = None
    output_format: base.Format | None = None  # The beta's name for `output_config.format`.
    stop_sequences: base.StopStrings | None = None
    max_tokens: base.Count | None = None
    stream: bool | None = None


class Messages(base.ApiCall):
    id_prefix = "msg_"

    def __init__(self, body: Json, memory: base.Memory) -> None:
        super().__init__(body, memory)
        given = base.read(body, _Body)
        shown, deferred, others = _divided(given.tools or [])
        offered = dict(zip(base.names_of(shown + deferred), shown + deferred, strict=True))
        read = self._read_each(given.messages, partial(read_message, tools=offered))
        messages = list(chain.from_iterable(read))
        last = messages[-1] if messages else {}
        is_prefilled = last.get("role") == "assistant" and "tool_calls" not in last
        prefill = messages.pop()["content"] if is_prefilled else ""
        system = [{"role": "system", "content": base.text_of(given.system)}] if given.system else []
        choice, output = given.tool_choice or _ToolChoice(), given.output_config or _OutputConfig()
        form = output.format or given.output_format
        self.model, self.streams = given.model, bool(given.stream)
        self.request = ChatRequest(
            messages=conversation([*system, *messages]),
            tools=shown,
            deferred_tools=deferred,
            may_call=choice.type != "none",
            prefill=prefill,
            stop=tuple(given.stop_sequences or ()),
            max_tokens=given.max_tokens,
            ignored=base.ignored_in(body | {"effort": output.effort}, _NOT_HONOURED, others),
            tool_rule=tool_rule(
                offered,
                required=choice.type in ("any", "tool"),
                among=[choice.name] if choice.type == "tool" else [],
                parallel=not choice.disable_parallel_tool_use,
            ),
            format_rule=form.rule if form else "",
        )

    @staticmethod
    def error(refusal: Refusal) -> Json:
        message = str(refusal)
        if isinstance(refusal, NoRoom):
            sizes = f"{refusal.tokens} tokens > {refusal.limit} maximum"
            message = f"prompt is too long: {sizes}: {refusal}"
        usual = "invalid_request_error" if refusal.status < 500 else "api_error"
        kind = _ERROR_TYPES.get(refusal.status, usual)
        return {"type": "error", "error": {"type": kind, "message": message}}

    def body(self, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        return self._empty() | _ending(reply) | {"content": _blocks(reply), "usage": _usage(reply)}

    def opening(self) -> str:
        return base.event({"type": "message_start", "message": self._empty()})

    def keep_alive(self) -> str:
        return base.event({"type": "ping"})

    def events(self, replies: Sequence[Reply]) -> Iterator[str]:
        (reply,) = replies
        calls = iter(reply.calls)
        for index, block in enumerate(_blocks(reply)):
            blank: Json
            match block["type"]:
                case "thinking":
                    blank = {"thinking": "", "signature": ""}
                    deltas = [{"type": f"{key}_delta", key: block[key]} for key in blank]
                case "text":
                    blank, deltas = {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
                case _:
                    blank, text = {"input": {}}, base.arguments_text(next(calls))
                    deltas = [{"type": "input_json_delta", "partial_json": text}]
            start = {"type": "content_block_start", "index": index, "content_block": block | blank}
            yield base.event(start)
            for delta in deltas:
                yield base.event({"type": "content_block_delta", "index": index, "delta": delta})
            yield base.event({"type": "content_block_stop", "index": index})
        yield base.event({"type": "message_delta", "delta": _ending(reply), "usage": _usage(reply)})
        yield base.event({"type": "message_stop"})

    def failure(self, refusal: Refusal) -> str:
        return base.event(self.error(refusal))

    def _empty(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": 0, "output_tokens": 0},
        }


def _divided(tools: list[_Tool]) -> tuple[list[Json], list[Json], list[str]]:
    """The functions that the prompt shows, those that it does not, and the other tools' types.

    A deferred function is shown where a `tool_reference` names it, so finding one begins no new
    sequence. If Anthropic's own search was to find it, it is shown from the start.
    """
    types = [tool.type or "custom" for tool in tools if tool.input_schema is None]
    others = [kind for kind in types if not kind.startswith(_TOOL_SEARCH)]
    shown, deferred = list[Json](), list[Json]()
    for tool in (tool for tool in tools if tool.input_schema is not None):
        (deferred if tool.defer_loading and others == types else shown).append(tool.function)
    return shown, deferred, others


def _blocks(reply: Reply) -> list[Json]:
    blocks: list[Json] = []
    if reply.reasoning:
        blocks.append({"type": "thinking", "thinking": reply.reasoning, "signature": _SIGNATURE})
    if reply.message["content"] or not reply.calls:  # Many programs read the first text unchecked.
        blocks.append({"type": "text", "text": reply.message["content"]})
    for call in reply.calls:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    return blocks


def _ending(reply: Reply) -> Json:
    if reply.finish != "stop":
        reason = "max_tokens" if reply.finish == "length" else "model_context_window_exceeded"
    elif reply.calls:
        reason = "tool_use"
    else:
        reason = "stop_sequence" if reply.stop_string else "end_turn"
    stop_string = reply.stop_string if reason == "stop_sequence" else None
    return {"stop_reason": reason, "stop_sequence": stop_string}


def _usage(reply: Reply) -> Json:
    return {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens}
