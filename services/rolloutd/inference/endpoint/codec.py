"""From a request to the ids that the model is given, and from its turn's ids to a reply."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from rolloutd.chat import ChatFormat, Message, ids_before
from rolloutd.core.parts import check_pixels, images_in
from rolloutd.inference.endpoint.exchange import ChatRequest, Reply
from rolloutd.inference.endpoint.instructions import unfenced, with_rules
from rolloutd.inference.rollouts.turns import RecordedTurn
from rolloutd.model.files import DECODED_AT_ONCE

_FEW_MESSAGES, _FEW_CHARACTERS = 32, 4096
_CALLS_IN_A_TURN = 100
_NUMBERED_TURNS = 1000  # Beyond these, a call's id would be longer than some templates take.


class Codec:
    """Its methods that render raise ValueError if the template refuses.

    Those that take a `room`, in tokens, may raise `TooLong` instead of giving more ids than that.
    Only large work goes to a thread, since the hand-over takes longer than a usual turn's work.
    """

    def __init__(self, chat_format: ChatFormat, *, follows_template: bool) -> None:
        """With `follows_template`, the model sees only the reasoning that its template shows."""
        self._model, self._chat = chat_format.model, chat_format.chat
        self._reader, self.follows_template = chat_format.reader, follows_template

    async def prompt_ids(self, request: ChatRequest, room: int) -> list[int]:
        def render() -> list[int]:
            messages, tools = self._plain((with_rules(request.messages, request), request.tools))
            ids = self._chat.prompt_ids(self._chat.with_calls_shown(messages), tools, room)
            return self._finished(ids, messages, request, room)

        return await asyncio.to_thread(render)

    async def gap_ids(self, request: ChatRequest, known: int, last_id: int, room: int) -> list[int]:
        """From `last_id`, which ended the first `known` messages, to the model's next turn."""
        earlier = self._chat.abridged(request.messages[:known])
        new = with_rules(request.messages[known:], request)

        def render() -> list[int]:
            before, after, tools = self._plain((earlier, new, request.tools))
            ids = self._chat.reply_ids(before, after, last_id, tools, room)
            return self._finished(ids, after, request, room)

        texts = [request.prefill, *(message["content"] for message in new)]
        is_short = all(isinstance(t, str) for t in texts) and sum(map(len, texts)) < _FEW_CHARACTERS
        is_small = is_short and len(earlier) + len(new) < _FEW_MESSAGES
        return render() if is_small else await asyncio.to_thread(render)

    async def drops_any(self, request: ChatRequest, thoughts: Sequence[str]) -> bool:
        """Whether the model is to go without any of this earlier reasoning, which is in order."""

        def render() -> str:
            messages, tools = self._plain((request.messages, request.tools))
            return self._chat.prompt_text(self._chat.with_calls_shown(messages), tools)

        shown, place = await asyncio.to_thread(render), 0
        return any((place := shown.find(thought, place)) < 0 for thought in thoughts)

    async def reply(self, request: ChatRequest, turn: RecordedTurn) -> Reply:
        """The ids of its calls come from the turn's number, so a replay gives the same ones."""
        lead_in = ids_before(turn.sequence.prompt_ids, turn.sequence.ids, turn.start)
        if turn.length <= DECODED_AT_ONCE:
            return self._reply(request, turn, lead_in, turn.ids)
        return await asyncio.to_thread(self._reply, request, turn, lead_in, turn.ids)

    def _reply(
        self, request: ChatRequest, turn: RecordedTurn, lead_in: Sequence[int], ids: Sequence[int]
    ) -> Reply:
        text = self._model.decode(ids, special_tokens=True) if request.stop else ""
        stop_string = min((s for s in request.stop if s in text), key=text.index, default=None)

        def read(tools: Sequence[Message]) -> dict[str, Any]:
            return self._reader.with_tools(tools).read(
                ids,
                lead_in,
                earlier_calls=turn.number % _NUMBERED_TURNS * _CALLS_IN_A_TURN,
                prompt=[{"role": "assistant", "content": request.prefill}],
                stop_string=stop_string,
            )

        message = read([*request.tools, *request.deferred_tools] if request.may_call else ())
        if any(isinstance(c["function"]["arguments"], str) for c in message.get("tool_calls", ())):
            message = read(())  # No API has a place for a call that cannot be read.
        if request.format_rule:
            message["content"] = unfenced(message["content"])
        return Reply(message, turn.finish, stop_string, turn.context_start, len(ids), ids)

    def _plain(self, value: Any) -> Any:
        """With its special tokens broken up, so that no text of the client's can forge a turn."""
        if isinstance(value, str):
            return self._chat.without_special_tokens(value)
        if isinstance(value, Mapping):
            return {self._plain(key): self._plain(inner) for key, inner in value.items()}
        return list(map(self._plain, value)) if isinstance(value, list | tuple) else value

    def _finished(
        self, ids: list[int], shown: Sequence[Message], request: ChatRequest, room: int
    ) -> list[int]:
        """Adds the prefill to the ids of the `shown` messages, and checks them."""
        if request.prefill:
            ids += self._chat.encode(self._plain(request.prefill), room)
        if len(ids) < room:  # Otherwise they are refused, and their images need no decoding.
            check_pixels(images_in(shown))
        if not ids:
            raise ValueError("they give no tokens")
        self._model.check_ids(ids)
        return ids
