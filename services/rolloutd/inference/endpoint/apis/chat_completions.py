"""OpenAI's Chat Completions. Reasoning is in `reasoning_content`, as model servers have it."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from rolloutd.chat import Message, tool_call
from rolloutd.core.messages import with_text_arguments
from rolloutd.core.parts import with_data_uris
from rolloutd.inference.endpoint.apis import base
from rolloutd.inference.endpoint.apis.base import Json
from rolloutd.inference.endpoint.apis.conversations import conversation
from rolloutd.inference.endpoint.exchange import ChatRequest, Refusal, Reply
from rolloutd.inference.endpoint.instructions import tool_rule

_NOT_HONOURED: base.NotHonoured = {
    "temperature": (),
    "top_p": (),
    "top_k": (),
    "min_p": (0,),
    "repetition_penalty": (1,),
    "frequency_penalty": (),
    "presence_penalty": (),
    "seed": (),
    "logprobs": (False,),
    "logit_bias": ({},),
    "reasoning_effort": (),
    "chat_template_kwargs": ({},),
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
    reasoning: Any = None  # As some servers name it.
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None


class _Tool(Struct):
    type: str = "function"
    function: _Function | None = None  # Other kinds of tool have none.


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _AllowedChoice(Struct, tag="allowed_tools"):
    allowed_tools: _Allowed


class _NamedChoice(Struct, tag="function"):
    function: _Function


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Body(Struct):
    messages: list[Any]
    model: str = ""
    tools: list[_Tool] | None = None
    functions: list[Any] | None = None
    tool_choice: Literal["auto", "none", "required"] | _NamedChoice | _AllowedChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: base.Format | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    stop: base.StopString | base.StopStrings | None = None
    max_tokens: base.Count | None = None
    max_completion_tokens: base.Count | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


class _Choice(Struct):
    message: Json
    finish_reason: str | None = None


class _Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Completion(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]
    usage: _Usage | None = None


class ChatCompletions(base.ApiCall):
    id_prefix = "chatcmpl-"
    error = staticmethod(base.openai_error)

    def __init__(self, body: Json, memory: base.Memory) -> None:
        super().__init__(body, memory)
        given = base.read(body, _Body)
        if given.functions:
            raise Refusal("the parameter 'functions' is not supported; send them as 'tools'")
        functions = [tool.function for tool in given.tools or () if tool.function]
        others = [tool.type for tool in given.tools or () if not tool.function]
        self.model, self.streams = given.model, bool(given.stream)
        self._streams_usage = bool(given.stream_options and given.stream_options.include_usage)
        self.request = ChatRequest(
            messages=conversation(self._read_each(given.messages, _read_message)),
            tools=[base.function_tool(f.name, f.description, f.parameters) for f in functions],
            may_call=given.tool_choice != "none",
            stop=(given.stop,) if isinstance(given.stop, str) else tuple(given.stop or ()),
            max_tokens=given.max_completion_tokens or given.max_tokens,
            choices=given.n or 1,
            ignored=base.ignored_in(body, _NOT_HONOURED, others),
            tool_rule=_tool_rule(given, [function.name for function in functions]),
            format_rule=given.response_format.rule if given.response_format else "",
        )

    def body(self, replies: Sequence[Reply]) -> Json:
        choices = [
            _choice(index, _finish_reason(reply), message=_write_message(reply))
            for index, reply in enumerate(replies)
        ]
        return self._head("chat.completion") | {"choices": choices, "usage": _usage(replies)}

    def opening(self) -> str:
        return self._opening_of(0)

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def events(self, replies: Sequence[Reply]) -> Iterator[str]:
        for index, reply in enumerate(replies):
            if index:
                yield self._opening_of(index)
            message = _write_message(reply)
            for key in "reasoning_content", "content":
                if message.get(key):
                    yield self._chunk(_choice(index, None, delta={key: message[key]}))
            for place, call in enumerate(message.get("tool_calls", ())):
                delta = {"tool_calls": [{"index": place} | call]}
                yield self._chunk(_choice(index, None, delta=delta))
            yield self._chunk(_choice(index, _finish_reason(reply), delta={}))
        if self._streams_usage:
            yield self._chunk(usage=_usage(replies))
        yield "data: [DONE]\n\n"

    def failure(self, refusal: Refusal) -> str:
        return base.event(self.error(refusal), named=False)

    def _opening_of(self, index: int) -> str:
        return self._chunk(_choice(index, None, delta={"role": "assistant", "content": ""}))

    def _head(self, kind: str) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model}

    def _chunk(self, *choices: Json, **more: Json) -> str:
        chunk = self._head("chat.completion.chunk") | {"choices": choices} | more
        return base.event(chunk, named=False)


def write_messages(messages: Sequence[Message], images: Sequence[bytes] = ()) -> list[Json]:
    """As a client sends them. `images` are those that they name, but do not hold."""
    lists = (own for one in messages if isinstance(own := one.get("content"), list))
    held = [part["data"] for own in lists for part in own if "data" in part]
    return list(map(with_text_arguments, with_data_uris(messages, [*images, *held])))


def read_reply(body: Any) -> Reply:
    """From another server's answer. Raises `Refusal`."""
    completion = base.read(body, _Completion)
    choice, usage = completion.choices[0], completion.usage or _Usage()
    message = _read_message(choice.message | {"role": "assistant"}, "$.choices[0].message")
    finish = "length" if choice.finish_reason == "length" else "stop"
    return Reply(message, finish, None, usage.prompt_tokens, usage.completion_tokens)


def _tool_rule(given: _Body, offered: list[str]) -> str:
    required, among = given.tool_choice == "required", []
    match given.tool_choice:
        case _NamedChoice(function):
            required, among = True, [function.name]
        case _AllowedChoice(allowed):
            required = allowed.mode == "required"
            among = [tool.function.name for tool in allowed.tools if tool.function]
    parallel = given.parallel_tool_calls is not False
    return tool_rule(offered, required=required, among=among, parallel=parallel)


def _read_message(item: Any, place: str) -> Message:
    message = base.read(item, _Message, place)
    read = base.content_of if message.role in ("user", "tool") else base.text_of
    content: Any = read(message.content)
    match message.role:
        case "assistant":
            calls = [
                tool_call(call.id, call.function.name, base.arguments_of(call.function.arguments))
                for call in message.tool_calls or ()
            ]
            reasoning = message.reasoning if isinstance(message.reasoning, str) else ""
            return base.assistant(content, message.reasoning_content or reasoning, calls)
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


def _choice(index: int, finish_reason: str | None, **content: Json) -> Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def _finish_reason(reply: Reply) -> str:
    if reply.finish != "stop":
        return "length"
    return "tool_calls" if reply.calls else "stop"


def _usage(replies: Sequence[Reply]) -> Json:
    read, written = replies[0].input_tokens, sum(reply.output_tokens for reply in replies)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
