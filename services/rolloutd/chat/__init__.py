"""Between chat messages and token ids. Nothing here knows of agents or rollouts.

`rendering` gives the ids of a prompt and of what comes between two turns. `reader` gives the
message that a sampled turn holds, by the model's `reasoning` markers and `call_formats`.
`checks` tries a template before any rollout depends on it.
"""

from rolloutd.chat.reader import ChatFormat, TurnReader, ids_before
from rolloutd.chat.rendering import Chat, TooLong
from rolloutd.chat.template import Message, tool_call

__all__ = ["Chat", "ChatFormat", "Message", "TooLong", "TurnReader", "ids_before", "tool_call"]
