"""How each family of open models marks its reasoning."""

import re
from collections.abc import Collection


class Reasoning:
    def __init__(self, sign: str, opening: str, closing: str, *, header: str = "") -> None:
        self.sign = sign  # The family's template or vocabulary has it.
        self.opening = re.compile(opening)
        self.closing = re.compile(closing)
        # Some families write a turn as several messages. Each has a header, and all end alike.
        self.header = re.compile(header) if header else None
        self._left_open = re.compile(rf"(?:{opening})\s*\Z")

    def is_open_after(self, text: str) -> bool:
        return bool(self._left_open.search(text))


def _between(opening: str, closing: str) -> Reasoning:
    return Reasoning(closing, re.escape(opening), re.escape(closing))


_THINK = _between("<think>", "</think>")
_OTHERS = (
    _between("[THINK]", "[/THINK]"),
    _between("\u25c1think\u25b7", "\u25c1/think\u25b7"),
    _between("<mm:think>", "</mm:think>"),
    _between("<ernie:think>", "</ernie:think>"),
    _between("<|START_THINKING|>", "<|END_THINKING|>"),
    _between("<|inner_prefix|>", "<|inner_suffix|>"),
    Reasoning("<channel|>", r"<\|channel>(?:thought)?", r"<channel\|>"),
    Reasoning(
        "<|channel|>",
        r"<\|channel\|>analysis<\|message\|>",
        r"<\|end\|>",
        header=r"<\|start\|>assistant|<\|channel\|>[^<]*(?:<\|constrain\|>\w*)?(?:<\|message\|>|\Z)",
    ),
    Reasoning(
        " to=self",
        r" ?to=self<\|message\|>",
        r"<\|eom\|>",
        header=r"<\|start\|>assistant| ?to=[\w.-]+<\|message\|>",
    ),
    Reasoning(
        "<|content_thinking|>",
        r"<\|content_thinking\|>",
        r"<\|end_message\|>",
        header=r"<\|message_model\|>|<\|content_text\|>",
    ),
)


def reasoning_of(template: str, tokens: Collection[str]) -> list[Reasoning]:
    """A model's own markers, and `<think>`, which a prompt can ask of any model."""
    return [*(own for own in _OTHERS if own.sign in template or own.sign in tokens), _THINK]
