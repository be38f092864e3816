"""Reads the chat message that a sampled turn holds."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

from rolloutd.chat.arguments import parameters_by_tool, typed
from rolloutd.chat.call_bodies import Call, call_from
from rolloutd.chat.call_formats import HINTED, format_of
from rolloutd.chat.reasoning import reasoning_of
from rolloutd.chat.rendering import Chat
from rolloutd.chat.scanning import Parts, Scanner
from rolloutd.chat.template import TRIAL_NAME, Message, Template, call_id, tool_call
from rolloutd.config.task import Dataset
from rolloutd.model.files import ModelFiles

LEAD_IN = 64
"""So many tokens before a turn hold all that a template writes to open it."""

_UNREADABLE = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


def ids_before(prompt_ids: Sequence[int], response_ids: Sequence[int], start: int) -> list[int]:
    """The `before` of `TurnReader.read`, for the turn that begins at `start` in the response."""
    return [*prompt_ids[-LEAD_IN:], *response_ids[max(0, start - LEAD_IN) : start]]


class TurnReader:
    """Chooses the model's formats once, from its template and vocabulary."""

    def __init__(self, model: ModelFiles, settings: Dataset, tools: Sequence[Message] = ()) -> None:
        self._model = model
        self._template = template = Template(model, settings)
        self._has_response_template = template.applies and bool(model.tokenizer.response_template)
        self.parameters = parameters_by_tool(tools)
        tokens = {token.content for token in model.added_tokens.values()}
        source = str(model.tokenizer.chat_template)
        trial_turn = template.trial_turn[1] if template.trial_turn else None
        self._own = format_of(trial_turn, source, tokens)
        self.formats = [self._own] if self._own else []
        if not template.shows_tools:
            self.formats.insert(0, HINTED)
        self._styles = styles = reasoning_of(source, tokens)
        self._syntaxes = [syntax for own in self.formats for syntax in own.syntaxes]
        self._scanner = Scanner(styles, self._syntaxes, self.parameters)
        self._ignores_calls = False
        special = {token.content for token in model.added_tokens.values() if token.special}
        # Whether a response's text, which has no special tokens, shows where its reasoning ends.
        self.reasons_in_think_tags = len(styles) == 1 and "</think>" not in special

    def with_tools(self, tools: Sequence[Message]) -> Self:
        """A reader for other tools. With none, what looks like a call stays in the content."""
        other = copy(self)
        other.parameters, other._ignores_calls = parameters_by_tool(tools), not tools
        other._scanner = Scanner(self._styles, self._syntaxes if tools else (), other.parameters)
        return other

    @property
    def call_shape(self) -> str:
        """Completes "a call must be", for a model whose call cannot be read."""
        return self.formats[0].shape if self.formats else "written as the instructions say"

    @property
    def reads_calls(self) -> bool:
        if self.formats or not self._has_response_template:
            return bool(self.formats)
        if not self._template.trial_turn:
            return "tool_calls" in self._model.tokenizer.response_template["fields"]
        prompt, turn = self._template.trial_turn
        parts = _parse_turn(self._model.tokenizer, turn, prompt) or Parts()
        return [call.name for call in parts.calls] == [TRIAL_NAME]

    def read(
        self,
        ids: Sequence[int],
        before: Sequence[int],
        *,
        earlier_calls: int = 0,
        prompt: Sequence[Message] = (),
        stop_string: str | None = None,
        on_plain_text: Callable[[str], None] | None = None,
    ) -> dict[str, Any]:
        """An assistant message. A call that cannot be read has its text for `arguments`.

        Args:
            ids: The turn, with the token that ended it.
            before: The ids that the turn follows. The last `LEAD_IN` are enough.
            earlier_calls: How many calls the conversation has had, since ids count on from there.
            prompt: For a first turn, which continues the prompt's last message if that is its own.
            stop_string: The turn is read only as far as this.
            on_plain_text: Gets `ids` decoded without special tokens, if that takes no more work.
        """
        model = self._model
        ending = ids[-1:] if ids and ids[-1] in model.eos_ids else []
        text = model.decode(ids[: len(ids) - len(ending)], special_tokens=True)
        special = model.special_ids.intersection(ids)
        if on_plain_text and special == set(ending) and not (ending and ending[0] in ids[:-1]):
            on_plain_text(text)
        text = text.partition(stop_string)[0] if stop_string else text
        lead_in = model.decode(before[-LEAD_IN:], special_tokens=True)
        begun = str(prompt[-1]["content"]) if prompt and prompt[-1]["role"] == "assistant" else ""
        inside = self._scanner.opened_by(lead_in) or self._scanner.scan(begun, None).open_reasoning
        parts = self._scanner.scan(text, inside)
        # Response templates end a call at a closing tag inside an argument, and strip an argument's
        # indentation. So a call in a known format stays as it was scanned.
        if self._has_response_template and not (parts.calls or parts.open_reasoning):
            whole = text + model.decode(ending, special_tokens=True)
            parts = self._corrected(_parse_turn(model.tokenizer, whole, lead_in), parts)

        content, reasoning = parts.content, parts.reasoning
        for number in special | (model.added_tokens.keys() & set(ending)):
            content = content.replace(model.added_tokens[number].content, "")
            reasoning = reasoning.replace(model.added_tokens[number].content, "")
        # White space counts in a turn that is all content, such as the rest of a function.
        message: dict[str, Any] = {
            "role": "assistant",
            "content": content if parts.content == text else content.strip(),
        }
        if reasoning:
            message["reasoning_content"] = reasoning
        if parts.calls:
            numbered = enumerate(parts.calls, earlier_calls + 1)
            message["tool_calls"] = [self._as_entry(call, number) for number, call in numbered]
        return message

    def read_response(
        self, ids: Sequence[int], is_sampled: Sequence[int], prompt_ids: Sequence[int]
    ) -> list[dict[str, Any]]:
        """The messages of a response of which only the tokens are known.

        All that stands between two turns becomes one user message, with the template's own words.
        """
        messages, start, calls = [], 0, 0
        for sampled, run in groupby(is_sampled):
            own = ids[start : start + len(list(run))]
            if sampled:
                before = ids_before(prompt_ids, ids, start)
                messages.append(self.read(own, before, earlier_calls=calls))
                calls += len(messages[-1].get("tool_calls", ()))
            else:
                messages.append({"role": "user", "content": self._model.decode(own)})
            start += len(own)
        return messages

    def _as_entry(self, call: Call, number: int) -> dict[str, Any]:
        arguments = call.arguments
        if not isinstance(arguments, str):
            arguments = typed(arguments or {}, self.parameters.get(call.name, {}))
        return tool_call(call.call_id or call_id(number), call.name, arguments)

    def _corrected(self, parsed: Parts | None, scanned: Parts) -> Parts:
        """The tokenizer's own reading, except where response templates are known to go wrong.

        They may take `f(x)` in a sentence for a call, and miss a `<think>` that a prompt asked for.
        """
        if parsed is None:
            is_call = self.parameters and not self._own
            return Parts(calls=[Call("", scanned.content)]) if is_call else scanned
        is_unknown = any(call.name not in self.parameters for call in parsed.calls)
        if is_unknown and (self._own or self._ignores_calls):
            return scanned
        return scanned if scanned.reasoning and not (parsed.reasoning or parsed.calls) else parsed


@dataclass(frozen=True)
class ChatFormat:
    """How a task's model reads and writes. It is chosen once, at start-up."""

    model: ModelFiles
    chat: Chat
    reader: TurnReader
    tools: Sequence[Message]


def _parse_turn(tokenizer: Any, text: str, before: str) -> Parts | None:
    """None if the text does not fit the response template, as when a call's JSON is broken."""
    try:
        # If `before` lacks the template's anchor, all of it would be read as the model's words.
        leaks = tokenizer.parse_response("", prefix=before).get("content", "").strip()
    except _UNREADABLE:
        leaks = False  # The template has a field that an empty turn lacks.
    try:
        message: Mapping[str, Any] = tokenizer.parse_response(text, prefix="" if leaks else before)
        calls = [call_from(call.get("function", call)) for call in message.get("tool_calls") or ()]
    except _UNREADABLE:
        return None
    reasoning = message.get("reasoning_content") or message.get("thinking") or ""
    return Parts(str(message.get("content") or ""), str(reasoning).strip(), calls)
