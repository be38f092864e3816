"""Tries a model's template on what an agent will ask of it. Each check raises ValueError."""

from collections.abc import Iterator
from contextlib import contextmanager

from rolloutd.chat.reader import TurnReader
from rolloutd.chat.rendering import Chat
from rolloutd.chat.template import (
    TRIAL_ARGUMENTS,
    TRIAL_NAME,
    TRIAL_QUESTION,
    TRIAL_TOOL,
    call_id,
    tool_call,
)
from rolloutd.model.files import ModelFiles


def check_tools_are_shown(chat: Chat, model: ModelFiles) -> None:
    with _or_else("the model cannot be shown its tools"):
        ids = chat.prompt_ids([TRIAL_QUESTION], [TRIAL_TOOL])
        if TRIAL_NAME not in model.decode(ids, special_tokens=True):
            raise ValueError("the chat template leaves them out, even from a system message")


def check_calls_are_answered(chat: Chat, reader: TurnReader, model: ModelFiles) -> None:
    if not reader.reads_calls:
        raise ValueError(
            "the model's tool calls cannot be read: its chat template writes them in no known "
            "format, and its tokenizer has no response_template that reads them"
        )
    call = tool_call(call_id(1), TRIAL_NAME, TRIAL_ARGUMENTS)
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    with _or_else("the model cannot be shown a tool's reply"):
        reply = {"role": "tool", "content": "In France."}
        chat.reply_ids([TRIAL_QUESTION, turn], [reply], min(model.eos_ids, default=0), [TRIAL_TOOL])


def check_turns_are_answered(chat: Chat, model: ModelFiles) -> None:
    turn = {"role": "assistant", "content": "In France."}
    with _or_else("the model cannot be shown a reply"):
        chat.reply_ids([TRIAL_QUESTION, turn], [TRIAL_QUESTION], min(model.eos_ids, default=0))


@contextmanager
def _or_else(consequence: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{consequence}: {error}") from None
