"""What an agent asks and what it gets, in no API's spelling.

A message is a dict as chat templates take it. Its `role` is system, user, assistant or tool, and
its `content` is text, or parts if it has an image. A call's `arguments` are a dict.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rolloutd.chat import Message


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    messages: Sequence[Message]
    role: str = ""  # Whose turn is asked for, if the task has roles.
    tools: Sequence[Message] = ()
    deferred_tools: Sequence[Message] = ()  # They may be called, but only a message shows them.
    may_call: bool = True  # Whether calls in the turn are read, given that there are tools.
    prefill: str = ""  # The words with which the model's turn begins.
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    choices: int = 1  # How many turns are asked for.
    # What the model is told about the calls in its next turn, and about the form of its answer.
    tool_rule: str = ""
    format_rule: str = ""
    # Parameters that change nothing here. The names are from a fixed set, as they label a metric.
    ignored: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Reply:
    message: Message
    finish: str  # "stop", "length" or "context_limit".
    stop_string: str | None  # The one that ended the turn. It is not in the message.
    input_tokens: int
    output_tokens: int
    ids: Sequence[int] = ()  # Empty for a frozen role.

    @property
    def calls(self) -> Sequence[Message]:
        calls: Sequence[Message] = self.message.get("tool_calls", ())
        return calls

    @property
    def reasoning(self) -> str:
        return str(self.message.get("reasoning_content", ""))


class Refusal(Exception):
    """The request gets no turn. Each API writes this as an error of its own shape."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class NoRoom(Refusal):
    """The context is full, or the rollout has used up its tokens or turns.

    Clients know one error for this, mostly by its wording, so each API words it as its maker does.
    """

    def __init__(self, reason: str, detail: str, *, tokens: int, limit: int) -> None:
        """`reason` is the rollout's `finish_reason`, if it ends here."""
        super().__init__(detail)
        self.reason, self.tokens, self.limit = reason, tokens, limit
