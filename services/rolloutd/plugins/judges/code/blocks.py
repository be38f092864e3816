"""Finds the program in an answer."""

import re

# A fence opens at the end of a line, and closes on a line of its own or where the answer ends.
_BLOCK = re.compile(
    r"^(?P<indent> *+)[^`\n]*+(?P<fence>`{3,}+) *+(?P<language>[\w+#-]*+)[^`\n]*+\n"
    r"(?P<code>.*?)(?:(?P<closing>(?P=fence))`*+ *+$|\Z)",
    re.MULTILINE | re.DOTALL,
)
_PYTHON = ("", "py", "py3", "python", "python3")


def last_block(answer: str) -> str | None:
    """The last fenced block that is not marked as another language.

    A block that was cut off counts only if no whole one comes before it.
    """
    blocks = _BLOCK.finditer(answer.replace("\r\n", "\n"))
    if not (found := [block for block in blocks if block["language"].lower() in _PYTHON]):
        return None
    last = ([block for block in found if block["closing"]] or found)[-1]
    return re.sub(f"(?m)^{last['indent']}", "", last["code"])
