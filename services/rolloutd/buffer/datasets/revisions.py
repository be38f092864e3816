"""What the reader does with a row that an earlier version of it did not.

A run that is under way must not get other prompts or labels in silence. So a row lists the
revisions that shaped it, and the buffer stops before it draws one that is newer than the run.

To change how any row is read, raise `records.READER_VERSION`, add a revision with that version, and
note it on exactly the rows that come out differently.
"""

from enum import Enum


class Revision(Enum):
    """The reader's version that brought it, and its effect in the user's words."""

    FINAL_ANSWER = 2, "the label is taken from final_answer"
    JOINED_COLUMNS = 2, "the prompt is joined from two columns"
    SYSTEM_COLUMN = 2, "the system column is the system message"
    CHOICES = 2, "the choices are lettered in the prompt, and the label is a letter"
    LAST_REPLY = 2, "the assistant's last message is left out of the prompt"
    CALL_ARGUMENTS = 2, "the arguments of tool calls are read from JSON text"
    QUOTED_MESSAGES = 2, "the prompt's text is read as a list of messages"
    UNPACKED = 2, "cells are read as they were before they were put in a table"
    TOOLS_SHOWN = 2, "the system message lists the tools, which the chat template leaves out"
    ONE_BOS = 2, "the prompt's own BOS token is not added again"

    def __init__(self, version: int, effect: str) -> None:
        self.version = version
        self.effect = effect
