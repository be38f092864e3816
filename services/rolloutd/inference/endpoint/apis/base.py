"""What the server needs of an API, and what the APIs share."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec

from rolloutd.chat import Message
from rolloutd.core import limits, parts
from rolloutd.core.nesting import MAX_DEPTH, is_too_deep
from rolloutd.inference.endpoint.exchange import ChatRequest, NoRoom, Refusal, Reply
from rolloutd.inference.endpoint.instructions import format_rule
from rolloutd.inference.endpoint.prefixes import PrefixCache

T = TypeVar("T")
Json = dict[str, Any]

NotHonoured = Mapping[str, tuple[Any, ...]]
"""An API's parameters that change nothing here, each with the values that ask for no change."""

Count = Annotated[int, msgspec.Meta(gt=0)]
StopString = Annotated[str, msgspec.Meta(min_length=1, max_length=1024)]
StopStrings = Annotated[list[StopString], msgspec.Meta(max_length=64)]

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
# Nobody here can search the web. Agents offer that unasked, so a refusal would stop them all.
_LEFT_OUT_TOOLS = ("web_search", "web_fetch")


@dataclass
class Memory:
    """What the APIs keep between one rollout's requests."""

    # For Responses: the conversation that each response ended, and each item of it, by their ids.
    conversations: dict[str, list[Message]] = field(default_factory=dict)
    items: dict[str, Json] = field(default_factory=dict)
    readings: dict[type, PrefixCache[Any]] = field(default_factory=lambda: defaultdict(PrefixCache))


class ApiCall(ABC):
    """One HTTP request, in one API's spelling.

    The constructor reads its body, and raises `Refusal` for a bad one. A stream is `opening`,
    any number of `keep_alive`, and then `events` or `failure`.
    """

    id_prefix: ClassVar[str]
    messages_key: ClassVar[str] = "messages"
    request: ChatRequest
    model: str  # It is given back. If the task has roles, it names one.
    streams: bool

    def __init__(self, body: Json, memory: Memory) -> None:
        self.id, self.created = self.id_prefix + secrets.token_hex(12), int(time.time())
        self._memory = memory
        _check_depth({key: value for key, value in body.items() if key != self.messages_key})

    def _read_each(self, items: list[Any], reader: Callable[[Any, str], T]) -> list[T]:
        """`reader` gets each message that no recent request has brought, and its place."""
        if len(items) > limits.ENDPOINT_MESSAGES:
            raise Refusal(f"the request has over {limits.ENDPOINT_MESSAGES} messages")

        def read_one(number: int, item: Any) -> T:
            _check_depth(item)
            return reader(item, f"$.{self.messages_key}[{number}]")

        return self._memory.readings[type(self)].map(read_one, items)

    @staticmethod
    @abstractmethod
    def error(refusal: Refusal) -> Json: ...

    @abstractmethod
    def body(self, replies: Sequence[Reply]) -> Json: ...

    @abstractmethod
    def opening(self) -> str: ...

    @abstractmethod
    def keep_alive(self) -> str: ...

    @abstractmethod
    def events(self, replies: Sequence[Reply]) -> Iterable[str]: ...

    @abstractmethod
    def failure(self, refusal: Refusal) -> str: ...


class Part(msgspec.Struct):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: Any = None  # In OpenAI's APIs.
    source: Any = None  # In Anthropic's.


Content = str | list[Part] | None


class Format(msgspec.Struct):
    """The form that is asked of an answer."""

    type: Literal["text", "json_object", "json_schema"] = "json_schema"
    description: str | None = None
    schema: Json | None = None
    json_schema: "Format | None" = None  # Chat Completions has the last two in here.

    @property
    def rule(self) -> str:
        own = self.json_schema or self
        return "" if self.type == "text" else format_rule(own.schema, own.description)


class _Parameters(msgspec.Struct):
    """The parts of a JSON schema that give a call's arguments their types."""

    properties: Json = {}
    required: list[str] = []


def read(value: Any, shape: type[T], place: str = "$") -> T:
    """Fields that `shape` does not name are ignored."""
    try:
        return msgspec.convert(value, shape)
    except (msgspec.ValidationError, UnicodeError) as error:
        problem, _, path = str(error).partition(" - at `$")
        raise Refusal(f"{problem} - at `{place}{path or '`'}") from None


def _check_depth(value: Any) -> None:
    if is_too_deep(value):
        raise Refusal(f"the body is nested over {MAX_DEPTH} levels deep")


def text_of(content: Content) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.type not in (*_TEXT_PARTS, "refusal"):
            raise Refusal(f"content of type {part.type!r:.50} is not supported; send text")
    return "\n".join(part.text or part.refusal for part in content)


def content_of(content: Content) -> parts.Content:
    """For a user's or a tool's message. It is text unless it has an image."""
    if not (isinstance(content, list) and any(p.type in parts.IMAGE_TYPES for p in content)):
        return text_of(content)
    try:
        return [
            parts.image_part(part.image_url or part.source)
            if part.type in parts.IMAGE_TYPES
            else {"type": "text", "text": text_of([part])}
            for part in content
        ]
    except ValueError as error:
        raise Refusal(str(error)) from None


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    """In the one spelling that templates are given, whichever API brought it."""
    if not name:
        raise Refusal("a function needs a name")
    read(parameters or {}, _Parameters, f"the parameters of {name:.100}: $")
    schema = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": schema}
    return {"type": "function", "function": function}


def names_of(tools: Iterable[Message]) -> list[str]:
    return [tool["function"]["name"] for tool in tools]


def arguments_of(text: str) -> Json:
    too_deep = Refusal(f"a call's arguments are nested over {MAX_DEPTH} levels deep")
    try:
        arguments = json.loads(text or "{}")
    except RecursionError:
        raise too_deep from None
    except ValueError:
        arguments = None
    if is_too_deep(arguments):
        raise too_deep
    if not isinstance(arguments, dict):
        raise Refusal(f"a call's arguments must be a JSON object, not {text!r:.100}")
    return arguments


def arguments_text(call: Message) -> str:
    return json.dumps(call["function"]["arguments"], ensure_ascii=False)


def assistant(content: str, reasoning: str, calls: Sequence[Message]) -> Json:
    optional = {"reasoning_content": reasoning, "tool_calls": list(calls)}
    return {"role": "assistant", "content": content} | {k: v for k, v in optional.items() if v}


def ignored_in(body: Json, not_honoured: NotHonoured, other_tools: Sequence[str]) -> Json:
    """For `ChatRequest.ignored`. `other_tools` has the type of each tool that is not shown.

    Raises `Refusal` for one without which the agent would be another agent.
    """
    for kind in other_tools:
        if not kind.startswith(_LEFT_OUT_TOOLS):
            raise Refusal(
                f"the model cannot be given a tool of type {kind!r:.50}; offer a function"
            )
    given = {name: body.get(name) for name in not_honoured}
    ignored = {name: v for name, v in given.items() if v not in (None, *not_honoured[name])}
    return ignored | {"tools": other_tools} if other_tools else ignored


def event(data: Json, *, named: bool = True) -> str:
    return (f"event: {data['type']}\n" if named else "") + f"data: {json.dumps(data)}\n\n"


def openai_error(refusal: Refusal) -> Json:
    message, code = str(refusal), {401: "invalid_api_key"}.get(refusal.status)
    if isinstance(refusal, NoRoom):
        code = "context_length_exceeded"
        message = (
            f"This model's maximum context length is {refusal.limit} tokens. However, your "
            f"messages resulted in {refusal.tokens} tokens: {refusal}"
        )
    kind = "invalid_request_error" if refusal.status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
