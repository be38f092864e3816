"""OpenAI's Responses. A turn is several items there: its reasoning, its words and each call."""

from collections.abc import Iterator
from itertools import count
from typing import Any, Literal

from msgspec import Struct

from rolloutd.chat import Message, tool_call
from rolloutd.inference.endpoint.apis import base
from rolloutd.inference.endpoint.apis.base import Json
from rolloutd.inference.endpoint.exchange import Refusal, Reply, Request

_NOT_HONOURED: base.NotHonoured = {
    "temperature": (),
    "top_p": (),
    "top_logprobs": (0,),
    "reasoning": ({},),
    "text": ({}, {"format": {"type": "text"}}),
    "truncation": ("disabled",),
    "context_management": ([],),
    "background": (False,),
    "tool_choice": ("auto", "none"),
    "parallel_tool_calls": (True,),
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


class _FunctionOutput(Struct, tag="function_call_output"):
    call_id: str
    output: base.Content


_Item = _Message | _Reasoning | _FunctionCall | _FunctionOutput


class _Tool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None


class _Body(Struct):
    input: str | list[Json]
    model: str = ""
    instructions: str | None = None
    previous_response_id: str | None = None
    conversation: None = None  # The Conversations API is not served.
    tools: list[_Tool] | None = None
    tool_choice: Any = None
    max_output_tokens: base.Count | None = None
    stream: bool | None = None


class Responses(base.ApiCall):
    id_prefix = "resp_"
    error = staticmethod(base.openai_error)

    def __init__(self, body: Json, stored: base.Stored) -> None:
        super().__init__(body, stored)
        given = base.read(body, _Body)
        previous = given.previous_response_id
        if previous and previous not in stored:
            raise Refusal(f"this rollout has no response with the id {previous!r:.100}")
        self._history = [*stored.get(previous or "", ()), *_read_input(given.input)]
        self._stored, self._numbers = stored, count()
        self._settings = {
            "instructions": given.instructions,
            "previous_response_id": previous,
            "max_output_tokens": given.max_output_tokens,
            "tools": body.get("tools") or [],
            "tool_choice": given.tool_choice or "auto",
        }
        system = [{"role": "system", "content": given.instructions}] if given.instructions else []
        functions = [tool for tool in given.tools or () if tool.type == "function"]
        has_other_tools = len(functions) < len(given.tools or ())
        self.model, self.streams = given.model, bool(given.stream)
        self.request = Request(
            messages=base.conversation([*system, *self._history]),
            tools=[base.function_tool(f.name, f.description, f.parameters) for f in functions],
            may_call=given.tool_choice != "none",
            max_tokens=given.max_output_tokens,
            ignored=base.ignored_in(body, _NOT_HONOURED, has_other_tools=has_other_tools),
        )

    def body(self, reply: Reply) -> Json:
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
        return self._response(status, output=output, usage=usage, incomplete_details=details)

    def opening(self) -> str:
        return self._event("created", response=self._response("in_progress")) + self.keep_alive()

    def keep_alive(self) -> str:
        """An event, since a client that bounds the time between two does not see comments."""
        return self._event("in_progress", response=self._response("in_progress"))

    def events(self, reply: Reply) -> Iterator[str]:
        response = self.body(reply)
        for index, item in enumerate(response["output"]):
            yield from self._item_events(item, index)
        yield self._event(response["status"], response=response)

    def failure(self, refusal: Refusal) -> str:
        error = self.error(refusal)["error"]
        failed = {"code": error["code"] or "server_error", "message": error["message"]}
        return self._event("failed", response=self._response("failed", error=failed))

    def _store(self, messages: list[Message]) -> None:
        """Each request may bring the whole history again, and one copy of a message is enough."""
        for place, earlier in enumerate(next(reversed(self._stored.values()), [])[: len(messages)]):
            if earlier == messages[place]:
                messages[place] = earlier
        self._stored[self.id] = messages

    def _response(self, status: str, **fields: Any) -> Json:
        head = {"id": self.id, "object": "response", "created_at": self.created, "status": status}
        blank: Json = {"output": [], "error": None, "incomplete_details": None, "usage": None}
        fixed = {"model": self.model, "parallel_tool_calls": True}
        return {**head, **fixed, **self._settings, **blank, **fields}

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
            own = {"call_id": call["id"], "name": call["function"]["name"], "status": "completed"}
            own["arguments"] = base.arguments_text(call)
            items.append({"type": "function_call", "id": f"fc_{suffix}_{number}", **own})
        return items

    def _item_events(self, item: Json, index: int) -> Iterator[str]:
        place = {"item_id": item["id"], "output_index": index}
        blank: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        begun = item | blank | {"status": "in_progress"}
        yield self._event("output_item.added", output_index=index, item=begun)
        if item["type"] == "function_call":
            text, name = item["arguments"], item["name"]
            yield self._event("function_call_arguments.delta", **place, delta=text)
            yield self._event("function_call_arguments.done", **place, name=name, arguments=text)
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


def _read_input(given: str | list[Json]) -> list[Message]:
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    messages: list[Message] = []
    for item in base.read([{"type": "message"} | item for item in given], list[_Item], "$.input"):
        message = _read_item(item)
        if messages and messages[-1]["role"] == message["role"] == "assistant":
            message = _joined(messages.pop(), message)
        messages.append(message)
    return messages


def _read_item(item: _Item) -> Message:
    match item:
        case _Reasoning():
            return base.assistant("", base.text_of(item.content or item.summary), ())
        case _FunctionCall():
            call = tool_call(item.call_id, item.name, base.arguments_of(item.arguments))
            return base.assistant("", "", [call])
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
