"""A model's chat template, and what trial renderings show of it."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from rolloutd.config.task import Dataset
from rolloutd.errors import brief
from rolloutd.model.files import ModelFiles

Message = Mapping[str, Any]

TRIAL_NAME, TRIAL_ARGUMENTS = "trial_tool", {"place": "Le Mans"}
TRIAL_TOOL: Message = {
    "type": "function",
    "function": {
        "name": TRIAL_NAME,
        "description": "Looks up a place.",
        "parameters": {
            "type": "object",
            "properties": {"place": {"type": "string", "description": "Its name."}},
            "required": ["place"],
        },
    },
}
TRIAL_QUESTION: Message = {"role": "user", "content": "Where is it held?"}


def tool_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's templates want 9 characters.


class Template:
    def __init__(self, model: ModelFiles, settings: Dataset) -> None:
        self._tokenizer = model.tokenizer
        self._sees = model.vision.token_id is not None
        self._arguments = settings.chat_template_kwargs
        self.applies = settings.apply_chat_template and bool(model.tokenizer.chat_template)

    def render(
        self, messages: Sequence[Message], tools: Sequence[Message] = (), *, next_turn: bool = True
    ) -> str:
        """With `next_turn`, the text ends where the model is to begin. Raises ValueError."""
        if any(message.get("tool_calls") for message in messages) and self._wants_json_text:
            messages = [_with_json_text(message) for message in messages]
        return self._render(messages, tools, next_turn)

    @cached_property
    def shows_tools(self) -> bool:
        return TRIAL_NAME in self._try([TRIAL_QUESTION], next_turn=True)

    @cached_property
    def trial_turn(self) -> tuple[str, str] | None:
        """The prompt, and a turn with a call as the template writes it. None if it shows none."""
        text = self._try(self._trial_calls(1, as_text=self._wants_json_text))
        if TRIAL_ARGUMENTS["place"] not in text:
            return None
        prompt = self._try([TRIAL_QUESTION], next_turn=True)
        if not text.startswith(prompt):  # Many templates open the reasoning only in a prompt.
            prompt = "".join(text.rpartition(TRIAL_QUESTION["content"])[:2])
        return prompt, text.removeprefix(prompt)

    @cached_property
    def shows_several_calls(self) -> bool:
        text = self._try(self._trial_calls(2, as_text=self._wants_json_text))
        return text.count(TRIAL_ARGUMENTS["place"]) == 2

    @cached_property
    def _wants_json_text(self) -> bool:
        """Most templates take a call's arguments as a mapping, but DeepSeek V3's only as text."""
        as_mapping, as_text = (self._try(self._trial_calls(1, as_text=t)) for t in (False, True))
        return TRIAL_ARGUMENTS["place"] in as_text and TRIAL_ARGUMENTS["place"] not in as_mapping

    def _trial_calls(self, count: int, *, as_text: bool) -> list[Message]:
        calls = [tool_call(call_id(n), TRIAL_NAME, TRIAL_ARGUMENTS) for n in range(count)]
        turn = {"role": "assistant", "content": "", "tool_calls": calls}
        return [TRIAL_QUESTION, _with_json_text(turn) if as_text else turn]

    def _try(self, messages: Sequence[Message], *, next_turn: bool = False) -> str:
        """A template that refuses the messages shows nothing of them."""
        try:
            return self._render(messages, [TRIAL_TOOL], next_turn) if self.applies else ""
        except ValueError:
            return ""

    def _render(
        self, messages: Sequence[Message], tools: Sequence[Message], next_turn: bool
    ) -> str:
        if self._wants_parts:
            messages = [_with_parts(message) for message in messages]
        return self._apply(messages, tools, next_turn)

    @cached_property
    def _wants_parts(self) -> bool:
        """Some templates for images show nothing of a `content` that is plain text."""

        def shows(message: Message) -> bool:
            with contextlib.suppress(ValueError):
                return TRIAL_QUESTION["content"] in self._apply([message], (), next_turn=True)
            return False

        return self._sees and not shows(TRIAL_QUESTION) and shows(_with_parts(TRIAL_QUESTION))

    def _apply(self, messages: Sequence[Message], tools: Sequence[Message], next_turn: bool) -> str:
        render: Any = self._tokenizer.apply_chat_template
        fixed = {"tools": list(tools) or None, "add_generation_prompt": next_turn}
        try:
            return str(render(list(messages), **self._arguments | fixed | {"tokenize": False}))
        except Exception as error:  # noqa: BLE001 - a template is a program, and can raise anything
            raise ValueError(f"the chat template refuses it: {brief(error)}") from None


def _with_parts(message: Message) -> Message:
    text = message.get("content")
    parts = [{"type": "text", "text": text}]
    return {**message, "content": parts} if isinstance(text, str) else message


def _with_json_text(message: Message) -> Message:
    def converted(call: Any) -> Any:
        match call:
            case {"function": {"arguments": Mapping() as arguments} as function}:
                text = json.dumps(arguments, ensure_ascii=False)
                return {**call, "function": {**function, "arguments": text}}
        return call

    calls = message.get("tool_calls")
    return {**message, "tool_calls": list(map(converted, calls))} if calls else message
