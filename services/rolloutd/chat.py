"""Between chat messages and token ids: a whole prompt, or what comes between two turns."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from rolloutd.config.task import Dataset
from rolloutd.model_files import ModelFiles

Message = Mapping[str, Any]

_TURN = "\ue000turn\ue000"  # Stands for the model's turn while a template is rendered.
_TOOLS_HINT = (
    "You may call these tools:\n{}\n"
    'To call one, write <tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call>'
)


class Chat:
    """Its methods raise ValueError for messages that cannot be rendered."""

    def __init__(self, model: ModelFiles, settings: Dataset) -> None:
        self._model = model
        self._tokenizer = model.tokenizer
        self._arguments = settings.chat_template_kwargs
        self._templated = settings.apply_chat_template and bool(model.tokenizer.chat_template)

    def prompt_ids(self, messages: Sequence[Message], tools: Sequence[Message]) -> list[int]:
        if tools and not (self._templated and "tools" in str(self._tokenizer.chat_template)):
            messages, tools = _describing(tools, messages), ()
        if not self._templated:
            return self._encode("\n\n".join(m["content"] for m in messages), special_tokens=True)
        # A template writes its own special tokens. Adding them again would double the BOS.
        return self._encode(self._render(messages, tools))

    def reply_ids(self, messages: Sequence[Message], last_id: int) -> list[int]:
        """From the model's last token to the start of its next turn.

        The conversation so far is not rendered again: its sampled tokens must stay as they are, and
        many templates rewrite earlier turns.
        """
        if not self._templated:
            return self._encode("".join(f"\n\n{m['content']}" for m in messages) + "\n\n")
        opening = [{"role": "user", "content": "."}, {"role": "assistant", "content": _TURN}]
        _, found, between = self._render([*opening, *messages], ()).partition(_TURN)
        if not found or not between:
            raise ValueError("the chat template does not keep earlier turns")
        ids, ends = self._encode(between), self._model.eos_ids
        return ids[1:] if last_id in ends and ids[0] in ends else ids

    def as_plain_text(self, text: str, max_tokens: int) -> str:
        """Bounds a tool's output, and breaks up whatever in it would read as a special token."""
        cut = text[: 64 * max_tokens].encode(errors="replace").decode()
        for token in self._tokenizer.added_tokens_decoder.values():
            if token.special and len(token.content) > 1 and token.content in cut:
                cut = cut.replace(token.content, f"{token.content[0]} {token.content[1:]}")
        ids = self._encode(cut)
        if len(ids) <= max_tokens and len(text) <= 64 * max_tokens:
            return cut
        return self._model.decode(ids[:max_tokens]) + " [cut]"

    def _render(self, messages: Sequence[Message], tools: Sequence[Message]) -> str:
        render: Any = self._tokenizer.apply_chat_template
        fixed = {"tools": list(tools) or None, "add_generation_prompt": True, "tokenize": False}
        try:
            return str(render(list(messages), **self._arguments | fixed))
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses it: {error}") from None

    def _encode(self, text: str, *, special_tokens: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("it holds half of a surrogate pair") from None
        return list(self._tokenizer.encode(text, add_special_tokens=special_tokens))


def _describing(tools: Sequence[Message], messages: Sequence[Message]) -> list[Message]:
    """For a template that would leave the tools out."""
    hint = _TOOLS_HINT.format("\n".join(json.dumps(tool) for tool in tools))
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": hint}, *messages]
    return [{"role": "system", "content": f"{messages[0]['content']}\n\n{hint}"}, *messages[1:]]
