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
_PIECE = 1 << 14  # Characters. A long text is measured in pieces, before it is tokenized whole.
_CUT_TOKENS = 64  # Far more than a cut between two pieces adds.
_CHARACTERS_A_TOKEN = 4  # As is usual. A text that seems to fit is not measured first.


class TooLong(ValueError):
    """A text has far more tokens than there is room for, and so was not tokenized to its end."""

    def __init__(self, tokens: int) -> None:
        super().__init__(f"it has about {tokens} tokens")
        self.tokens = tokens


class Chat:
    """Its methods raise ValueError for messages that cannot be rendered.

    Those that take a `room`, in tokens, may raise `TooLong` instead of giving more ids than that.
    """

    def __init__(self, model: ModelFiles, settings: Dataset) -> None:
        self._model = model
        self._template = Template(model, settings)
        self._owes_warning = settings.apply_chat_template and not self._template.applies

    def prompt_ids(
        self, messages: Sequence[Message], tools: Sequence[Message], room: int | None = None
    ) -> list[int]:
        # A template writes its own special tokens. Adding them again would double the BOS.
        text, is_plain = self.prompt_text(messages, tools), not self._template.applies
        ids = self.encode(text, room, special_tokens=is_plain)
        return self._model.vision.expand(ids, images_in(messages))

    def with_calls_shown(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Puts earlier calls in words, if the template knows of none."""
        return messages if self._template.trial_turn else list(map(_with_calls_in_words, messages))

    def abridged(self, conversation: Sequence[Message]) -> Sequence[Message]:
        """As much of a conversation as `reply_ids` needs."""
        return self._gaps.abridged(conversation) if self._template.applies else conversation[-1:]

    def reply_ids(
        self,
        conversation: Sequence[Message],
        replies: Sequence[Message],
        last_id: int,
        tools: Sequence[Message] = (),
        room: int | None = None,
    ) -> list[int]:
        """From `last_id`, with which the model ended `conversation`, to the start of its next turn.

        Sampled tokens must stay as they are, and many templates rewrite earlier turns. So only what
        follows the model's last turn is taken from the template.
        """
        if images_in(replies):
            self._model.vision.check_it_sees()
        if not self._template.applies:
            _refuse_images(replies)
            return self.encode("".join(f"\n\n{m['content']}" for m in replies) + "\n\n", room)
        shown = tools if self._template.shows_tools else ()
        ids = self.encode(self._gaps.text(conversation, replies, last_id, shown), room)
        return self._model.vision.expand(ids, images_in(replies))

    def turn_ids(self, messages: Sequence[Message], tools: Sequence[Message]) -> list[int]:
        """What the model would have sampled to write the last message, through its end token."""
        text, ends = messages[-1]["content"], self._model.eos_ids
        if self._template.applies:
            before = self.prompt_text(messages[:-1], tools)
            whole = self.prompt_text(messages, tools, next_turn=False)
            if not whole.startswith(before):
                raise ValueError(
                    "the chat template does not show the assistant's message as the model would "
                    "write it, so the rollout needs its tokens"
                )
            text = whole.removeprefix(before)
        ids = self.encode(text)
        if last := max((n for n, one in enumerate(ids, 1) if one in ends), default=0):
            return ids[:last]
        if (end := self._model.tokenizer.eos_token_id) is None:
            raise ValueError("the model has no end token")
        return [*self.encode(text.rstrip()), end]

    def as_plain_text(self, text: str, max_tokens: int) -> str:
        """Bounds a tool's output, and breaks up its special tokens."""
        cut = self.without_special_tokens(text[: 64 * max_tokens])
        if len(cut.encode()) < max_tokens:  # A token has at least one byte, so none is cut.
            return cut
        ids = self.encode(cut)
        if len(ids) <= max_tokens and len(text) <= 64 * max_tokens:
            return cut
        return self._model.decode(ids[:max_tokens]) + " [cut]"

    def without_special_tokens(self, text: str) -> str:
        """Breaks up whatever would read as a special token, so that no text can forge a turn."""
        text = text.encode(errors="replace").decode()
        for start, tokens in self._special_tokens.items():
            for token in tokens if start in text else ():
                text = text.replace(token, f"{token[0]} {token[1:]}")
        return text

    @cached_property
    def _special_tokens(self) -> dict[str, list[str]]:
        """By how they begin. A vocabulary may have thousands, and few texts hold any."""
        tokens: dict[str, list[str]] = {}
        for token in self._model.added_tokens.values():
            if token.special and len(token.content) > 1:
                tokens.setdefault(token.content[:3], []).append(token.content)
        return tokens

    @cached_property
    def _gaps(self) -> TurnGaps:
        return TurnGaps(self._model, self._template)

    def prompt_text(
        self, messages: Sequence[Message], tools: Sequence[Message], *, next_turn: bool = True
    ) -> str:
        if images_in(messages):
            self._model.vision.check_it_sees()
        if tools and not self._template.shows_tools:
            messages, tools = _describing(tools, messages), ()
        if self._template.applies:
            return self._template.render(messages, tools, next_turn=next_turn)
        _refuse_images(messages)
        if self._owes_warning:
            self._owes_warning = False
            log.warning(
                "the model has no chat template, so it gets each prompt as plain text. If that is "
                "meant, set dataset.apply_chat_template to false."
            )
        return "\n\n".join(m["content"] for m in messages)

    def encode(
        self, text: str, room: int | None = None, *, special_tokens: bool = False
    ) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("it holds half of a surrogate pair") from None
        if room is not None and len(text) > max(_PIECE, _CHARACTERS_A_TOKEN * room):
            self._check_it_may_fit(text, room)
        return list(self._model.tokenizer.encode(text, add_special_tokens=special_tokens))

    def _check_it_may_fit(self, text: str, room: int) -> None:
        """A tokenizer takes seconds and hundreds of megabytes for each megabyte of text."""
        tokens = 0
        for count, start in enumerate(range(0, len(text), _PIECE), 1):
            tokens += len(self.encode(text[start : start + _PIECE]))
            if tokens - count * _CUT_TOKENS > room:
                raise TooLong(tokens * len(text) // min(len(text), start + _PIECE))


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
