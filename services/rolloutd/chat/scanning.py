"""Divides a turn's text into reasoning, content and calls.

The text is read from left to right. So a call inside the reasoning is only reasoning, and a marker
inside a call's argument is only text.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from rolloutd.chat.call_bodies import Call
from rolloutd.chat.call_formats import Syntax
from rolloutd.chat.reasoning import Reasoning


@dataclass
class Parts:
    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    open_reasoning: Reasoning | None = None  # A turn that ends in one has no content or calls.


class Scanner:
    def __init__(
        self, styles: Sequence[Reasoning], syntaxes: Sequence[Syntax], tools: Collection[str]
    ) -> None:
        self._styles = styles
        self._tools = tools
        self._markers: dict[re.Pattern[str], Reasoning | Syntax | None] = {
            **{syntax.opening: syntax for syntax in syntaxes},
            **{style.opening: style for style in styles},
            **{style.closing: None for style in styles if not style.header},
        }

    def opened_by(self, before: str) -> Reasoning | None:
        """Many templates end a prompt with the marker that opens the reasoning."""
        return next((style for style in self._styles if style.is_open_after(before)), None)

    def scan(self, text: str, inside: Reasoning | None) -> Parts:
        """`inside` is the reasoning that is open where the text begins."""
        content: list[str] = []
        thoughts: list[str] = []
        calls: list[Call] = []
        place, ahead = 0, [found for marker in self._markers if (found := marker.search(text))]
        while inside or ahead:
            if inside:
                if not (closing := inside.closing.search(text, place)):
                    return Parts(
                        reasoning=_joined([*thoughts, text[place:]]), open_reasoning=inside
                    )
                thoughts.append(inside.opening.sub("", text[place : closing.start()], count=1))
                place, inside = closing.end(), None
                ahead = _from(place, ahead)
                continue
            first = min(ahead, key=lambda found: found.start())
            content.append(text[place : first.start()])
            place = first.end()
            match self._markers[first.re]:
                case Reasoning() as style:
                    inside = style
                case Syntax() as syntax:
                    read, place = syntax.read(first, self._tools)
                    calls += read
                    content += [] if read else [first[0]]
                case None:  # The model left out the opening marker, so it was reasoning so far.
                    thoughts, content, calls = [*thoughts, "".join(content)], [], []
            ahead = _from(max(place, first.start() + 1), ahead)
        said = "".join([*content, text[place:]])
        for style in self._styles:
            said = style.header.sub("", said) if style.header else said
        return Parts(said, _joined(thoughts), calls)


def _from(place: int, matches: list[re.Match[str]]) -> list[re.Match[str]]:
    """Each pattern's next match. Only those that were passed are searched for again."""
    renewed = (m if m.start() >= place else m.re.search(m.string, place) for m in matches)
    return [found for found in renewed if found]


def _joined(thoughts: Sequence[str]) -> str:
    return "\n\n".join(filter(None, map(str.strip, thoughts)))
