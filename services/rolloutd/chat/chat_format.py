"""All that turns one task's messages into ids, and its model's ids into messages."""

from collections.abc import Sequence
from dataclasses import dataclass

from rolloutd.chat.reader import TurnReader
from rolloutd.chat.rendering import Chat
from rolloutd.chat.template import Message
from rolloutd.model.files import ModelFiles


@dataclass(frozen=True)
class ChatFormat:
    """How a task's model reads and writes. It is chosen once, at start-up."""

    model: ModelFiles
    chat: Chat
    reader: TurnReader
    tools: Sequence[Message]
