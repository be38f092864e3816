"""Anthropic's Messages."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from rolloutd.chat import Message, tool_call
from rolloutd.inference.endpoint.apis import base
from rolloutd.inference.endpoint.apis.base import Json
from rolloutd.inference.endpoint.exchange import NoRoom, Refusal, Reply, Request

_NOT_HONOURED: base.NotHonoured = {
    "temperature": (),
    "top_p": (),
    "top_k": (),
    "thinking": (),
    "output_config": ({},),
    "context_management": (),
    "tool_choice": ({"type": "auto"}, {"type": "none"}),
}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
_BILLING = "x-anthropic-billing-header:"  # Claude Code's, with a hash that differs in each request.
_SIGNATURE = "unsigned"  # Some clients drop a thinking block whose signature is empty.


class _Text(Struct, tag="text"):
    text: str


class _Image(Struct, tag="image"):
    source: Json


class _Thinking(Struct, tag="thinking"):
    thinking: str


class _RedactedThinking(Struct, tag="redacted_thinking"):
    pass


class _ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class _ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: base.Content = None


class _Message(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Text | _Image | _Thinking | _RedactedThinking | _ToolUse | _ToolResult]


class _Tool(Struct):
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None  # Anthropic's own tools have none.


class _Body(Struct):
    messages: list[_Message]
    model: str = ""
    system: base.Content = None
    tools: list[_Tool] | None = None
    tool_choice: Json | None = None
    stop_sequences: base.StopStrings | None = None
    max_tokens: base.Count | None = None
    stream: bool | None = None


class Messages(base.ApiCall):
    id_prefix = "msg_"

    def __init__(self, body: Json, stored: base.Stored) -> None:
        super().__init__(body, stored)
        given = base.read(body, _Body)
        messages = [one for message in given.messages for one in _read_message(message)]
        last = messages[-1] if messages else {}
        is_prefilled = last.get("role") == "assistant" and "tool_calls" not in last
        prefill = messages.pop()["content"] if is_prefilled else ""
        functions = [tool for tool in given.tools or () if tool.input_schema is not None]
        has_other_tools = len(functions) < len(given.tools or ())
        self.model, self.streams = given.model, bool(given.stream)
        self.request = Request(
            messages=base.conversation([*_read_system(given.system), *messages]),
            tools=[base.function_tool(f.name, f.description, f.input_schema) for f in functions],
            may_call=given.tool_choice != {"type": "none"},
            prefill=prefill,
            stop=tuple(given.stop_sequences or ()),
            max_tokens=given.max_tokens,
            ignored=base.ignored_in(body, _NOT_HONOURED, has_other_tools=has_other_tools),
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

    def body(self, reply: Reply) -> Json:
        return self._empty() | _ending(reply) | {"content": _blocks(reply), "usage": _usage(reply)}

    def opening(self) -> str:
        return base.event({"type": "message_start", "message": self._empty()})

    def keep_alive(self) -> str:
        return base.event({"type": "ping"})

    def events(self, reply: Reply) -> Iterator[str]:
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


def _read_system(system: base.Content) -> list[Message]:
    if isinstance(system, list):
        system = [part for part in system if not part.text.startswith(_BILLING)]
    return [{"role": "system", "content": base.text_of(system)}] if system else []


def _read_message(message: _Message) -> list[Message]:
    """A user's message gives one for each tool result, and then one for its text."""
    blocks = [_Text(message.content)] if isinstance(message.content, str) else message.content
    texts = [block.text for block in blocks if isinstance(block, _Text)]
    calls = [tool_call(b.id, b.name, b.input) for b in blocks if isinstance(b, _ToolUse)]
    results: list[Message] = [
        {"role": "tool", "tool_call_id": b.tool_use_id, "content": base.content_of(b.content)}
        for b in blocks
        if isinstance(b, _ToolResult)
    ]
    misplaced = results if message.role == "assistant" else calls
    if misplaced:
        raise Refusal("tool_use belongs in an assistant message, and tool_result in a user message")
    shown = [
        base.Part("text", text=b.text)
        if isinstance(b, _Text)
        else base.Part("image", source=b.source)
        for b in blocks
        if isinstance(b, _Text | _Image)
    ]
    if message.role != "user" and len(shown) > len(texts):
        raise Refusal("an image belongs in a user message")
    if message.role == "assistant":
        reasoning = "\n".join(block.thinking for block in blocks if isinstance(block, _Thinking))
        return [base.assistant("\n".join(texts), reasoning, calls)]
    said = {"role": message.role, "content": base.content_of(shown)}
    return [*results, said] if shown or not results else results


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
