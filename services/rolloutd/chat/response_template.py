"""Reads a turn with the tokenizer's own `parse_response`."""

from collections.abc import Mapping
from typing import Any

from rolloutd.chat.call_bodies import call_from
from rolloutd.chat.scanning import Parts

_UNREADABLE = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


def parse_turn(tokenizer: Any, text: str, before: str) -> Parts | None:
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
