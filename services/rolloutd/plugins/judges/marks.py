"""The marks that say where an answer stands: a box, `<answer>` tags, `####` or `Answer:`."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{(?!\s*\})")  # An empty one quotes the instruction.
_BARE_BOX = re.compile(r"\\boxed +(-?\d+(?:\.\d+)?)(?![\w^/])")
_BRACE = re.compile(r"\\.|[{}]")
_FILLER = r"(?:\s|\$|\\[][(),;! ]|\\q?quad|\\text\s*\{|\})*"
_BETWEEN_BOXES = re.compile(
    rf"{_FILLER}(?:(?:[,;]|(?:,{_FILLER})?(?:and|or)){_FILLER}(?:\w(?:_\{{?\w\}}?)?\s*=\s*)?)?"
)
# Four hashes are also a Markdown heading, so they mark an answer only where no word follows.
# The group `in_words` is for "the answer is", which a sentence may also say in passing.
MARKER = re.compile(
    r"(?:####(?![#\s]*[^\W\d]{2})|(?i:answer)\**\s*:|^[#* ]*(?i:final answer)\**[ \t]*$"
    r"|(?P<in_words>(?i:\banswers?(?: to [\w ]{1,30}?)? (?:is|are)\b))\**:?)[\s*]*",
    re.MULTILINE,
)


def last_tagged(text: str) -> str | None:
    """What the last `<answer>` holds. A stop string may have taken the closing tag."""
    _, tag, rest = text.rpartition("<answer>")
    return rest.partition("</answer>")[0].strip() if tag else None


def last_boxed(text: str) -> str:
    """What the last box holds, or "". Boxes joined by a comma, "and" or "or" give a list."""
    return around_last_box(text)[1]


def around_last_box(text: str) -> tuple[str, str, str]:
    """As `str.rpartition`, with `last_boxed` in the middle."""
    text = _BARE_BOX.sub(r"\\boxed{\1}", text)
    contents: list[str] = []
    following, after = len(text), 0
    for box in reversed(list(_BOX.finditer(text))):
        end = _closing_brace(text, box.end(), following)
        if end is None or (contents and not _BETWEEN_BOXES.fullmatch(text, end + 1, following)):
            break
        contents.insert(0, text[box.end() : end])
        following, after = box.start(), after or end + 1
    return text[:following] if contents else "", ", ".join(dict.fromkeys(contents)), text[after:]


def _closing_brace(text: str, start: int, stop: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start, stop):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None
