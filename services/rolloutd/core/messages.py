"""A rollout's chat messages, as they are stored and sent.

Nearly all their text is in the rollout's `response` already. So a message's `content` and
`reasoning_content` are stored as `{"span": [START, END]}` where they can be, counted in characters.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import dropwhile
from typing import Any

from rolloutd.core.packing import unpack_runs
from rolloutd.core.sequence import by_the_model, own_prompt, wire_sequences
from rolloutd.core.shortcuts import Sequences
from rolloutd.errors import InvalidRequest
from rolloutd.v1 import rollout_pb2 as pb

Messages = list[dict[str, Any]]

_TEXTS = ("reasoning_content", "content")
_SHORTEST_SPAN = 24  # A shorter text takes less room than its span.


class WithMessages:
    """Gives a rollout its `answer` and `messages`, when they are read: most trainers never do."""

    response: str
    _sequences: Sequences
    _prompt: Sequence[dict[str, Any]] = ()  # The group's messages.
    _given: Messages | None = None  # The whole conversation, if a caller gave it.
    _stored: tuple[str, str] | None = None  # `messages_json`, and the response that it points into.

    @property
    def answer(self) -> str:
        return _last_answer(self._own_messages())

    def _all_messages(self) -> Messages:
        return [*self._prompt, *self._own_messages()]

    def _give_messages(self, messages: Messages | None) -> None:
        if isinstance(messages, list | tuple) and all(isinstance(m, dict) for m in messages):
            self._given = list(messages)
        elif messages is not None:
            raise InvalidRequest("a rollout's messages must be a list of dicts")

    def _own_messages(self) -> Messages:
        if known := self._known_messages(self._prompt):
            return known
        first = self._sequences[0]
        if not (
            self.response
            and self._sequences.is_plain
            and by_the_model(first.response_mask, first.response_model_steps).all()
        ):
            return []  # Only a tokenizer could tell the model's words from the others.
        return [_as_one_turn(self.response)]

    def _known_messages(self, prompt: Sequence[dict[str, Any]]) -> Messages:
        """Those after the prompt's, if they were given or stored."""
        if self._given:
            return _after_prompt(self._given, prompt)
        return unpack_messages(*self._stored) if self._stored else []


def stored_answer(rollout: pb.Rollout) -> str:
    """The `answer` that it would have once read, with no cost of reading its tokens."""
    if (text := rollout.messages_json) and (messages := unpack_messages(text, rollout.response)):
        return _last_answer(messages)
    first, *others = wire_sequences(rollout)
    mask, steps = first.response_mask, first.response_model_steps
    is_the_models = 0 not in mask.values or (
        by_the_model(unpack_runs(mask), unpack_runs(steps)).all()
    )
    is_one_turn = is_the_models and not (others or own_prompt(first))
    return text_of(_as_one_turn(rollout.response)) if is_one_turn else ""


def pack_messages(messages: Iterable[Mapping[str, Any]], response: str) -> Messages:
    packed, place = [], 0
    for message in messages:
        packed.append(own := dict(message))
        for key in _TEXTS:
            text = own.get(key)
            is_long = isinstance(text, str) and len(text) >= _SHORTEST_SPAN
            if is_long and (start := response.find(own[key], place)) >= 0:
                place = start + len(own[key])
                own[key] = {"span": [start, place]}
    return packed


def unpack_messages(messages_json: str, response: str) -> Messages:
    messages: Messages = json.loads(messages_json)
    for message in messages:
        for key in _TEXTS:
            match message.get(key):
                case {"span": [int(start), int(end)]}:
                    message[key] = response[start:end]
    return messages


def _after_prompt(conversation: Messages, prompt: Sequence[Mapping[str, Any]]) -> Messages:
    """If the conversation begins otherwise than `prompt`, the rest begins with its first turn."""
    if conversation[: len(prompt)] == list(prompt):
        return conversation[len(prompt) :]
    return list(dropwhile(lambda message: message.get("role") != "assistant", conversation))


def _as_one_turn(response: str) -> dict[str, Any]:
    """Reads a text with no tokenizer at hand, so it knows only `<think>` as a mark of reasoning."""
    reasoning, closed, content = response.rpartition("</think>")
    if "<think>" in content:
        reasoning, content = response, ""
    elif closed:
        content = content.strip()
    reasoning = reasoning.replace("<think>", "").strip()
    message = {"role": "assistant", "content": content}
    return message | {"reasoning_content": reasoning} if reasoning else message


def text_of(message: Mapping[str, Any]) -> str:
    """A message's `content`, which may be a list of parts."""
    match message.get("content"):
        case str(text):
            pass
        case list(parts):
            text = "".join(str(part.get("text", "")) for part in parts if isinstance(part, dict))
        case _:
            text = ""
    return text.encode(errors="replace").decode()  # JSON can hold half a surrogate pair.


def _last_answer(messages: Messages) -> str:
    return next((text_of(m) for m in reversed(messages) if m.get("role") == "assistant"), "")


def with_text_arguments(message: Mapping[str, Any]) -> dict[str, Any]:
    """With its calls as Chat Completions has them."""

    def written(call: Mapping[str, Any]) -> dict[str, Any]:
        given = call["function"]["arguments"]
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": text}}

    calls = message.get("tool_calls")
    return {**message, "tool_calls": list(map(written, calls))} if calls else dict(message)
