"""Finds the text that a template puts between the model's turn and its next one.

That text depends on the conversation's structure: the roles, and the calls with their names and
ids. So the real conversation is rendered, less the rounds that only repeat a kind.
The model's own words are left out, since templates look for markers in them. A mark stands for the
last of them, and the gap is cut from after it.
"""

import re
import secrets
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from operator import eq
from typing import Any

from rolloutd.chat.abridging import abridged, switches_of
from rolloutd.chat.template import TRIAL_QUESTION, Message, Template, call_id, tool_call
from rolloutd.model.files import ModelFiles

_MARK = f"mark{secrets.token_hex(8)}"  # No message can hold it by chance or by design.


class TurnGaps:
    def __init__(self, model: ModelFiles, template: Template) -> None:
        self._model = model
        self._template = template
        self._end_tokens = [model.decode([i], special_tokens=True) for i in model.eos_ids]
        self._switches = switches_of(str(model.tokenizer.chat_template))

    def abridged(self, conversation: Sequence[Message]) -> Sequence[Message]:
        """A conversation that has the same gap after it, and is short if it can be."""
        shorter = abridged(conversation, self._switches)
        return conversation if len(shorter) < len(conversation) and self._counts else shorter

    def text(
        self,
        conversation: Sequence[Message],
        replies: Sequence[Message],
        last_id: int,
        tools: Sequence[Message],
    ) -> str:
        """Raises ValueError if the template refuses a reply, or would leave it out."""
        conversation = _alternating(conversation)
        outline = self._outline([*conversation, *replies], len(conversation) - 1)
        earlier, replies = outline[: len(conversation)], outline[len(conversation) :]
        marked = [{**reply, "content": f"{_MARK}-{n}-"} for n, reply in enumerate(replies)]
        trial = self._template.render([*earlier, *marked], tools).partition(f"{_MARK}.")[2]
        for reply in marked:
            if trial and reply["content"] not in trial:
                raise ValueError(f"the chat template leaves out a {reply['role']} message")
        as_last, going_on = self._after_mark(earlier, replies, tools)
        return going_on[self._gap_start(as_last, going_on, last_id, "tool_calls" in earlier[-1]) :]

    def _after_mark(
        self, earlier: Sequence[Message], replies: Sequence[Message], tools: Sequence[Message]
    ) -> tuple[str, str]:
        """What follows the model's last word if the conversation ends there, and if it goes on."""
        as_last = self._template.render(earlier, tools, next_turn=False)
        going_on = self._template.render([*earlier, *replies], tools).partition(f"{_MARK}.")[2]
        if not going_on:
            raise ValueError("the chat template does not keep earlier turns")
        return as_last.partition(f"{_MARK}.")[2], going_on

    def _gap_start(self, as_last: str, going_on: str, last_id: int, has_calls: bool) -> int:
        """How much of `going_on` the model has written itself."""
        shared = shared_length(as_last, going_on)  # The turn's closing ends here.
        last = self._model.decode([last_id], special_tokens=True)
        is_end_token = last_id in self._model.eos_ids
        is_marker = is_end_token or last_id in self._model.added_tokens
        if is_marker and 0 <= (found := going_on.find(last)) <= shared:
            return found + len(last)
        if not (is_end_token or has_calls):
            return 0  # A stop string ended the turn, so all of its closing is still to come.
        plain_closing, closing_token = self._plain_turn
        if (place := self._first_end_token(shared, as_last, going_on)) is not None:
            # The model's end token stands for the template's, as gpt-oss's <|return|> for <|end|>.
            stands_for = is_end_token and going_on.startswith(closing_token, place)
            return place + len(closing_token) * stands_for
        return len(going_on[:shared].removesuffix(plain_closing)) if has_calls else 0

    @cached_property
    def _counts(self) -> bool:
        """Whether the template numbers its turns, calls or images, and so needs them all."""
        calls = [tool_call(call_id(1), "trial", {})]
        rounds: tuple[tuple[Message, Message], ...] = (
            ({}, TRIAL_QUESTION),
            ({}, {"role": "user", "content": [{"type": "image"}]}),
            ({"tool_calls": calls}, {"role": "tool", "content": "Done."}),
        )

        def gap(turn: Message, reply: Message, count: int) -> str:
            messages = [TRIAL_QUESTION, *[{"role": "assistant", **turn}, reply] * count]
            outline = self._outline(messages, len(messages) - 2)
            try:
                return self._after_mark(outline[:-1], outline[-1:], ())[1]
            except ValueError:
                return ""  # A real conversation with such rounds is refused at any length.

        return any(gap(turn, reply, 4) != gap(turn, reply, 9) for turn, reply in rounds)

    @cached_property
    def _plain_turn(self) -> tuple[str, str]:
        """What closes a turn without calls, and the token in it that takes an end token's place."""
        turn = {"role": "assistant", "content": f"{_MARK}."}
        as_last, going_on = self._after_mark([TRIAL_QUESTION, turn], [TRIAL_QUESTION], ())
        closing = as_last[: shared_length(as_last, going_on)]
        place = self._first_end_token(len(closing), as_last)
        tokens = (token.content for token in self._model.added_tokens.values())
        found = [
            token for token in tokens if place is not None and going_on.startswith(token, place)
        ]
        return closing, max(found, key=len, default="")

    def _first_end_token(self, limit: int, *texts: str) -> int | None:
        places = (text.find(token) for text in texts for token in self._end_tokens if token)
        return min((place for place in places if 0 <= place <= limit), default=None)

    def _outline(self, messages: Sequence[Message], last_turn: int) -> list[Message]:
        """The messages without the model's words, and with an id and a name for each tool reply."""
        outline: list[Message] = []
        unanswered: list[dict[str, Any]] = []
        for place, message in enumerate(messages):
            if message["role"] == "assistant" and place <= last_turn:
                words = f"{_MARK}." if place == last_turn else "."
                is_answered = any(m["role"] == "tool" for m in messages[place + 1 : place + 2])
                calls = message.get("tool_calls") or () if is_answered else ()
                unanswered = [_outlined(call, n, words, calls) for n, call in enumerate(calls, 1)]
                outline.append(self._turn(words, unanswered))
            elif message["role"] == "tool" and unanswered:
                call, *unanswered = unanswered
                known = {"tool_call_id": call["id"], "name": call["function"]["name"]}
                outline.append({**known, **message})
            else:
                outline.append(message)
        return outline

    def _turn(self, words: str, calls: list[dict[str, Any]]) -> Message:
        if not (calls and self._template.trial_turn):  # To such a template, a call is content.
            return {"role": "assistant", "content": words}
        shown = calls if self._template.shows_several_calls else calls[-1:]
        return {"role": "assistant", "content": "", "tool_calls": shown}


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    return sum(takewhile(bool, map(eq, one, other)))


def _alternating(conversation: Sequence[Message]) -> list[Message]:
    """Many templates refuse two turns in a row, or a turn with no question before it."""
    pairs = zip(conversation, [*conversation[1:], TRIAL_QUESTION], strict=True)
    kept = [one for one, after in pairs if not one["role"] == after["role"] == "assistant"]
    return [TRIAL_QUESTION, *kept] if kept[0]["role"] == "assistant" else kept


def _outlined(call: Message, number: int, words: str, calls: Sequence[Message]) -> dict[str, Any]:
    name = plain_name(call.get("function", call).get("name", ""))
    arguments = {"words": words if number == len(calls) else "."}
    return tool_call(call.get("id") or call_id(number), name, arguments)


def plain_name(name: str) -> str:
    """Some templates repeat a tool's name in its reply, where it must not forge a marker."""
    return re.sub(r"[^\w.:-]", "_", name[:100]) or "unknown"
