"""Renders chat messages as token ids: a whole prompt, or what comes between two turns."""

import json
import logging
from collections.abc import Sequence
from functools import cached_property

from rolloutd.chat.template import Message, Template
from rolloutd.chat.turn_gaps import TurnGaps
from rolloutd.config.task import Dataset
from rolloutd.core.parts import images_in
from rolloutd.model.files import ModelFiles

log = logging.getLogger(__name__)

_TOOLS_HINT = (
    "You may call these tools:\n{}\n"
    'To call one, write <tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call>'
)


class Chat:
    """Its methods raise ValueError for messages that cannot be rendered."""

    def __init__(self, model: ModelFiles, settings: Dataset) -> None:
        self._model = model
        self._template = Template(model, settings)
        self._owes_warning = settings.apply_chat_template and not self._template.applies

    def prompt_ids(self, messages: Sequence[Message], tools: Sequence[Message]) -> list[int]:
        if images_in(messages):
            self._model.vision.check_it_sees()
        if tools and not self._template.shows_tools:
            messages, tools = _describing(tools, messages), ()
        if self._template.applies:
            # A template writes its own special tokens. Adding them again would double the BOS.
            return self._with_images(self._template.render(messages, tools), messages)
        _refuse_images(messages)
        if self._owes_warning:
            self._owes_warning = False
            log.warning(
                "the model has no chat template, so it gets each prompt as plain text. If that is "
                "meant, set dataset.apply_chat_template to false."
            )
        return self._encode("\n\n".join(m["content"] for m in messages), special_tokens=True)

    def history_ids(self, messages: Sequence[Message], tools: Sequence[Message]) -> list[int]:
        """As `prompt_ids`, and earlier calls are shown even if the template knows of none."""
        if not self._template.trial_turn:
            messages = [_with_calls_in_words(message) for message in messages]
        return self.prompt_ids(messages, tools)

    def continuation_ids(self, text: str) -> list[int]:
        return self._encode(text)

    def reply_ids(
        self,
        conversation: Sequence[Message],
        replies: Sequence[Message],
        last_id: int,
        tools: Sequence[Message] = (),
    ) -> list[int]:
        """From `last_id`, with which the model ended `conversation`, to the start of its next turn.

        Sampled tokens must stay as they are, and many templates rewrite earlier turns. So only what
        follows the model's last turn is taken from the template.
        """
        if images_in(replies):
            self._model.vision.check_it_sees()
        if not self._template.applies:
            _refuse_images(replies)
            return self._encode("".join(f"\n\n{m['content']}" for m in replies) + "\n\n")
        shown = tools if self._template.shows_tools else ()
        return self._with_images(self._gaps.text(conversation, replies, last_id, shown), replies)

    def as_plain_text(self, text: str, max_tokens: int) -> str:
        """Bounds a tool's output, and breaks up its special tokens."""
        cut = self.without_special_tokens(text[: 64 * max_tokens])
        if len(cut.encode()) < max_tokens:  # A token has at least one byte, so none is cut.
            return cut
        ids = self._encode(cut)
        if len(ids) <= max_tokens and len(text) <= 64 * max_tokens:
            return cut
        return self._model.decode(ids[:max_tokens]) + " [cut]"

    def without_special_tokens(self, text: str) -> str:
        """Breaks up whatever would read as a special token, so that no text can forge a turn."""
        text = text.encode(errors="replace").decode()
        for token in self._model.added_tokens.values():
            if token.special and len(token.content) > 1 and token.content in text:
                text = text.replace(token.content, f"{token.content[0]} {token.content[1:]}")
        return text

    @cached_property
    def _gaps(self) -> TurnGaps:
        return TurnGaps(self._model, self._template)

    def _with_images(self, text: str, messages: Sequence[Message]) -> list[int]:
        return self._model.vision.expand(self._encode(text), images_in(messages))

    def _encode(self, text: str, *, special_tokens: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("it holds half of a surrogate pair") from None
        return list(self._model.tokenizer.encode(text, add_special_tokens=special_tokens))


def _refuse_images(messages: Sequence[Message]) -> None:
    if images_in(messages):
        raise ValueError("only a chat template can place images")


def _describing(tools: Sequence[Message], messages: Sequence[Message]) -> list[Message]:
    """For a template that would leave the tools out."""
    hint = _TOOLS_HINT.format("\n".join(json.dumps(tool) for tool in tools))
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": hint}, *messages]
    return [{"role": "system", "content": f"{messages[0]['content']}\n\n{hint}"}, *messages[1:]]


def _with_calls_in_words(message: Message) -> Message:
    """As the hint asks the model to write them."""
    calls = (json.dumps(call["function"]) for call in message.get("tool_calls", ()))
    written = "".join(f"<tool_call>{call}</tool_call>" for call in calls)
    return {**message, "content": message["content"] + written} if written else message
