"""OpenAI's Responses. A turn is several items there: its reasoning, its words and each call."""

from collections.abc import Iterator, Sequence
from itertools import count, groupby
from operator import itemgetter
from typing import Any, Literal

from msgspec import Struct

from rolloutd.chat import Message, tool_call
from rolloutd.chat.turn_gaps import shared_length
from rolloutd.inference.endpoint.apis import base
from rolloutd.inference.endpoint.apis.base import Json
from rolloutd.inference.endpoint.apis.conversations import conversation
from rolloutd.inference.endpoint.apis.response_tools import (
    CUSTOM_ARGUMENT,
    Choice,
    Tool,
    Toolset,
    full_name,
)
from rolloutd.inference.endpoint.exchange import ChatRequest, Refusal, Reply

_NOT_HONOURED: base.NotHonoured = {
    "temperature": (),
    "top_p": (),
    "top_logprobs": (0,),
    "reasoning": ({},),
    "verbosity": (),
    "truncation": ("disabled",),
    "context_management": ([],),
    "background": (False,),
}
# By the type of a call's item: the key of its text, and the events that stream that text.
_CALL_TEXTS = {
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}


class _Message(Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: base.Content


class _Reasoning(Struct, tag="reasoning"):
    content: base.Content = None
    summary: base.Content = None


class _FunctionCall(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _CustomCall(Struct, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class _FunctionOutput(Struct, tag="function_call_output"):
    call_id: str
    output: base.Content


class _CustomOutput(_FunctionOutput, tag="custom_tool_call_output"):
    pass


class _Reference(Struct, tag="item_reference"):
    id: str


_Item = _Message | _Reasoning | _FunctionCall | _CustomCall | _FunctionOutput | _CustomOutput


class _Text(Struct):
    format: base.Format | None = None
    verbosity: Any = None


class _Body(Struct):
    input: str | list[Any]
    model: str = ""
    instructions: str | None = None
    previous_response_id: str | None = None
    conversation: None = None  # The Conversations API is not served.
    prompt: None = None  # Nor are stored prompts.
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | Choice | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    max_output_tokens: base.Count | None = None
    stream: bool | None = None


class Responses(base.ApiCall):
    id_prefix = "resp_"
    messages_key = "input"
    error = staticmethod(base.openai_error)

    def __init__(self, body: Json, memory: base.Memory) -> None:
        super().__init__(body, memory)
        given = base.read(body, _Body)
        previous = given.previous_response_id
        if previous and previous not in memory.conversations:
            raise Refusal(f"this rollout has no response with the id {previous!r:.100}")
        self._history = [*memory.conversations.get(previous or "", ()), *self._read(given.input)]
        self._numbers, self._tools = count(), Toolset(given.tools or [])
        parallel, text = given.parallel_tool_calls is not False, given.text or _Text()
        self._settings = {
            "instructions": given.instructions,
            "previous_response_id": previous,
            "max_output_tokens": given.max_output_tokens,
            "tools": body.get("tools") or [],
            "tool_choice": body.get("tool_choice") or "auto",
            "parallel_tool_calls": parallel,
        }
        system = [{"role": "system", "content": given.instructions}] if given.instructions else []
        wishes = body | {"verbosity": text.verbosity}
        self.model, self.streams = given.model, bool(given.stream)
        self.request = ChatRequest(
            messages=conversation([*system, *self._history]),
            tools=self._tools.functions,
            may_call=given.tool_choice != "none",
            max_tokens=given.max_output_tokens,
            ignored=base.ignored_in(wishes, _NOT_HONOURED, self._tools.other_types),
            tool_rule=self._tools.rule(given.tool_choice, parallel=parallel),
            format_rule=text.format.rule if text.format else "",
        )

    def body(self, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        self._store([*self._history, reply.message])
        usage = {
            "input_tokens": reply.input_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.input_tokens + reply.output_tokens,
        }
        status = "completed" if reply.finish == "stop" else "incomplete"
        details = None if reply.finish == "stop" else {"reason": "max_output_tokens"}
        output = self._items(reply, status)
        self._memory.items |= {item["id"]: item for item in output}
        return self._response(status, output=output, usage=usage, incomplete_details=details)

    def opening(self) -> str:
        return self._event("created", response=self._response("in_progress")) + self.keep_alive()

    def keep_alive(self) -> str:
        """An event, since a client that bounds the time between two does not see comments."""
        return self._event("in_progress", response=self._response("in_progress"))

    def events(self, replies: Sequence[Reply]) -> Iterator[str]:
        response = self.body(replies)
        for index, item in enumerate(response["output"]):
            yield from self._item_events(item, index)
        yield self._event(response["status"], response=response)

    def failure(self, refusal: Refusal) -> str:
        error = self.error(refusal)["error"]
        failed = {"code": error["code"] or "server_error", "message": error["message"]}
        return self._event("failed", response=self._response("failed", error=failed))

    def _read(self, given: str | list[Any]) -> list[Message]:
        if isinstance(given, str):
            return [{"role": "user", "content": given}]
        messages: list[Message] = []
        for role, run in groupby(self._read_each(given, self._read_item), itemgetter("role")):
            items = list(run)
            messages += [_joined(*items)] if role == "assistant" else items
        return messages

    def _read_item(self, given: Any, place: str) -> Message:
        item = base.read(given, Json, place)
        kind = item.get("type") or (
            "item_reference" if item.keys() <= {"id", "type"} else "message"
        )
        item = item | {"type": kind}
        if kind == "item_reference":
            if (name := base.read(item, _Reference, place).id) not in self._memory.items:
                raise Refusal(f"this rollout has no item with the id {name!r:.100}")
            item = self._memory.items[name]
        shape: Any = _Item
        return _as_message(base.read(item, shape, place))

    def _store(self, messages: list[Message]) -> None:
        """Each request may bring the whole history again, and one copy of a message is enough."""
        stored = self._memory.conversations
        last = next(reversed(stored.values()), [])
        shared = shared_length(last, messages)
        stored[self.id] = last[:shared] + messages[shared:]

    def _response(self, status: str, **fields: Any) -> Json:
        head = {"id": self.id, "object": "response", "created_at": self.created, "status": status}
        blank: Json = {"output": [], "error": None, "incomplete_details": None, "usage": None}
        return {**head, "model": self.model, **self._settings, **blank, **fields}

    def _items(self, reply: Reply, status: str) -> list[Json]:
        items: list[Json] = []
        suffix = self.id.removeprefix(self.id_prefix)
        if reply.reasoning:
            thought = {"type": "reasoning_text", "text": reply.reasoning}
            own: Json = {"summary": [], "content": [thought]}
            items.append({"type": "reasoning", "id": f"rs_{suffix}", **own})
        if reply.message["content"] or not reply.calls:
            part = {"type": "output_text", "text": reply.message["content"], "annotations": []}
            own = {"role": "assistant", "status": status, "content": [part]}
            items.append({"type": "message", "id": f"msg_{suffix}", **own})
        for number, call in enumerate(reply.calls):
            items.append({"id": f"fc_{suffix}_{number}", **self._tools.item_of(call)})
        return items

    def _item_events(self, item: Json, index: int) -> Iterator[str]:
        place = {"item_id": item["id"], "output_index": index}
        key, events = _CALL_TEXTS.get(item["type"], ("", ""))
        blank: Json = {key: ""} if key else {"content": []}
        begun = item | blank | {"status": "in_progress"}
        yield self._event("output_item.added", output_index=index, item=begun)
        if key:
            yield self._event(f"{events}.delta", **place, delta=item[key])
            yield self._event(f"{events}.done", **place, name=item["name"], **{key: item[key]})
        else:
            (part,), place = item["content"], place | {"content_index": 0}
            more = place | {"logprobs": []} if item["type"] == "message" else place
            yield self._event("content_part.added", **place, part=part | {"text": ""})
            yield self._event(f"{part['type']}.delta", **more, delta=part["text"])
            yield self._event(f"{part['type']}.done", **more, text=part["text"])
            yield self._event("content_part.done", **place, part=part)
        yield self._event("output_item.done", output_index=index, item=item)

    def _event(self, kind: str, **fields: Any) -> str:
        head = {"type": f"response.{kind}", "sequence_number": next(self._numbers)}
        return base.event(head | fields)


def _as_message(item: _Item) -> Message:
    match item:
        case _Reasoning():
            return base.assistant("", base.text_of(item.content or item.summary), ())
        case _FunctionCall():
            name = full_name(item.namespace, item.name)
            arguments = base.arguments_of(item.arguments)
            return base.assistant("", "", [tool_call(item.call_id, name, arguments)])
        case _CustomCall():
            name, arguments = full_name(item.namespace, item.name), {CUSTOM_ARGUMENT: item.input}
            return base.assistant("", "", [tool_call(item.call_id, name, arguments)])
        case _FunctionOutput():
            content = base.content_of(item.output)
            return {"role": "tool", "tool_call_id": item.call_id, "content": content}
        case _Message():
            role = "system" if item.role == "developer" else item.role
            read = base.content_of if role == "user" else base.text_of
            return {"role": role, "content": read(item.content)}


def _joined(*parts: Message) -> Message:
    content, reasoning = (
        "\n".join(part[key] for part in parts if part.get(key))
        for key in ("content", "reasoning_content")
    )
    calls = [call for part in parts for call in part.get("tool_calls", ())]
    return base.assistant(content, reasoning, calls)
