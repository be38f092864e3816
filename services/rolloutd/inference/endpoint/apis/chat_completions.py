"""OpenAI's Chat Completions. Reasoning is in `reasoning_content`, as SGLang and vLLM have it."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from rolloutd.chat import Message, tool_call
from rolloutd.inference.endpoint.apis import base
from rolloutd.inference.endpoint.apis.base import Json
from rolloutd.inference.endpoint.exchange import Refusal, Reply, Request

_NOT_HONOURED: base.NotHonoured = {
    "temperature": (),
    "top_p": (),
    "top_k": (),
    "min_p": (0,),
    "repetition_penalty": (1,),
    "frequency_penalty": (),
    "presence_penalty": (),
    "seed": (),
    "n": (1,),
    "logprobs": (False,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "reasoning_effort": (),
    "chat_template_kwargs": ({},),
    "functions": ([],),
    "tool_choice": ("auto", "none"),
    "parallel_tool_calls": (True,),
}


class _Called(Struct):
    name: str
    arguments: str = ""


class _ToolCall(Struct):
    id: str
    function: _Called


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: base.Content = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None


class _Tool(Struct):
    function: _Function | None = None  # Other kinds of tool have none.


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Body(Struct):
    messages: list[_Message]
    model: str = ""
    tools: list[_Tool] | None = None
    tool_choice: Any = None
    stop: base.StopString | base.StopStrings | None = None
    max_tokens: base.Count | None = None
    max_completion_tokens: base.Count | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


class ChatCompletions(base.ApiCall):
    id_prefix = "chatcmpl-"
    error = staticmethod(base.openai_error)

    def __init__(self, body: Json, stored: base.Stored) -> None:
        super().__init__(body, stored)
        given = base.read(body, _Body)
        functions = [tool.function for tool in given.tools or () if tool.function]
        has_other_tools = len(functions) < len(given.tools or ())
        self.model, self.streams = given.model, bool(given.stream)
        self._streams_usage = bool(given.stream_options and given.stream_options.include_usage)
        self.request = Request(
            messages=base.conversation([_read_message(message) for message in given.messages]),
            tools=[base.function_tool(f.name, f.description, f.parameters) for f in functions],
            may_call=given.tool_choice != "none",
            stop=(given.stop,) if isinstance(given.stop, str) else tuple(given.stop or ()),
            max_tokens=given.max_completion_tokens or given.max_tokens,
            ignored=base.ignored_in(body, _NOT_HONOURED, has_other_tools=has_other_tools),
        )

    def body(self, reply: Reply) -> Json:
        choice = _choice(_finish_reason(reply), message=_write_message(reply))
        return self._head("chat.completion") | {"choices": [choice], "usage": _usage(reply)}

    def opening(self) -> str:
        return self._chunk(_choice(None, delta={"role": "assistant", "content": ""}))

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def events(self, reply: Reply) -> Iterator[str]:
        message = _write_message(reply)
        for key in "reasoning_content", "content":
            if message.get(key):
                yield self._chunk(_choice(None, delta={key: message[key]}))
        for index, call in enumerate(message.get("tool_calls", ())):
            yield self._chunk(_choice(None, delta={"tool_calls": [{"index": index} | call]}))
        yield self._chunk(_choice(_finish_reason(reply), delta={}))
        if self._streams_usage:
            yield self._chunk(usage=_usage(reply))
        yield "data: [DONE]\n\n"

    def failure(self, refusal: Refusal) -> str:
        return base.event(self.error(refusal), named=False)

    def _head(self, kind: str) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model}

    def _chunk(self, *choices: Json, **more: Json) -> str:
        chunk = self._head("chat.completion.chunk") | {"choices": choices} | more
        return base.event(chunk, named=False)


def _read_message(message: _Message) -> Message:
    read = base.content_of if message.role in ("user", "tool") else base.text_of
    content: Any = read(message.content)
    match message.role:
        case "assistant":
            calls = [
                tool_call(call.id, call.function.name, base.arguments_of(call.function.arguments))
                for call in message.tool_calls or ()
            ]
            return base.assistant(content, message.reasoning_content or "", calls)
        case "tool" if message.tool_call_id is None:
            raise Refusal("a tool message needs a tool_call_id")
        case "tool":
            return {"role": "tool", "tool_call_id": message.tool_call_id, "content": content}
        case role:
            return {"role": "system" if role == "developer" else role, "content": content}


def _write_message(reply: Reply) -> Json:
    calls = [tool_call(c["id"], c["function"]["name"], base.arguments_text(c)) for c in reply.calls]
    message = base.assistant(reply.message["content"], reply.reasoning, calls)
    return message | {"content": None} if calls and not message["content"] else message


def _choice(finish_reason: str | None, **content: Json) -> Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def _finish_reason(reply: Reply) -> str:
    if reply.finish != "stop":
        return "length"
    return "tool_calls" if reply.calls else "stop"


def _usage(reply: Reply) -> Json:
    return {
        "prompt_tokens": reply.input_tokens,
        "completion_tokens": reply.output_tokens,
        "total_tokens": reply.input_tokens + reply.output_tokens,
    }
