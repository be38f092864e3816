"""From a request to the ids that the model is given, and from its turn's ids to a reply."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rolloutd.chat import ChatFormat, Message
from rolloutd.core.parts import check_pixels, images_in
from rolloutd.inference.endpoint.exchange import Reply, Request
from rolloutd.inference.rollouts.turns import RecordedTurn

_CALLS_IN_A_TURN = 100
_NUMBERED_TURNS = 1000  # Beyond these, a call's id would be longer than some templates take.


class Codec:
    """Its methods block. Those that render raise ValueError if the template refuses."""

    def __init__(self, chat_format: ChatFormat, *, follows_template: bool) -> None:
        """With `follows_template`, the model sees only the reasoning that its template shows."""
        self._model, self._chat = chat_format.model, chat_format.chat
        self._reader, self._follows_template = chat_format.reader, follows_template

    def prompt_ids(self, request: Request) -> list[int]:
        request = self._plain(request)
        check_pixels(images_in(request.messages))
        return self._with_prefill(self._chat.history_ids(request.messages, request.tools), request)

    def gap_ids(self, request: Request, known: int, last_id: int) -> list[int]:
        """From `last_id`, which ended the first `known` messages, to the model's next turn."""
        request = self._plain(request)
        earlier, new = request.messages[:known], request.messages[known:]
        check_pixels(images_in(new))
        return self._with_prefill(
            self._chat.reply_ids(earlier, new, last_id, request.tools), request
        )

    def drops_any(self, request: Request, thoughts: Sequence[str]) -> bool:
        """Whether any of this earlier reasoning must leave the context."""
        if not self._follows_template:
            return False
        shown = self._model.decode(self.prompt_ids(request), special_tokens=True)
        return any(thought not in shown for thought in thoughts)

    def reply(
        self, request: Request, turn: RecordedTurn, lead_in: Sequence[int], ids: Sequence[int]
    ) -> Reply:
        """The ids of its calls come from the turn's number, so a replay gives the same ones."""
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

        message = read(request.tools if request.may_call else ())
        if any(isinstance(c["function"]["arguments"], str) for c in message.get("tool_calls", ())):
            message = read(())  # No API has a place for a call that cannot be read.
        return Reply(
            message=message,
            finish=turn.finish,
            stop_string=stop_string,
            input_tokens=turn.context_start,
            output_tokens=len(ids),
        )

    def _plain(self, request: Request) -> Request:
        """With its special tokens broken up, so that no text of the client's can forge a turn."""
        parts = request.messages, request.tools, request.prefill
        messages, tools, prefill = _with_each_text(parts, self._chat.without_special_tokens)
        return replace(request, messages=messages, tools=tools, prefill=prefill)

    def _with_prefill(self, ids: list[int], request: Request) -> list[int]:
        if request.prefill:
            ids += self._chat.continuation_ids(request.prefill)
        if not ids:
            raise ValueError("they give no tokens")
        self._model.check_ids(ids)
        return ids


def _with_each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {change(key): _with_each_text(inner, change) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_with_each_text(inner, change) for inner in value]
    return value
