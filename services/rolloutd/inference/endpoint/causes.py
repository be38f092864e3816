"""Says why a request begins a new sequence, and where it first differs from the earlier ones."""

from collections.abc import Sequence
from itertools import takewhile
from operator import eq
from typing import NamedTuple

from rolloutd.inference.endpoint.tree import Form, Question, Tree

_SHOWN = 40  # Characters, on each side of a difference.


class Cause(NamedTuple):
    name: str
    detail: str

    def __str__(self) -> str:
        """As `Sequence.cause` has it."""
        return f"{self.name}: {self.detail}"


BRANCH = Cause("branch", "an earlier request went on from the same place")
REASONING = Cause("reasoning", "the template does not show earlier reasoning as it was sampled")


def cause_of(question: Question, tree: Tree) -> Cause:
    """For a request that continues no turn."""
    if (turn := tree.place_of(question, with_any_tools=True).parent) is not None:
        return Cause("changed_tools", f"the tools {_contrast(turn.tools, question.tools)}")
    forms = question.forms
    earlier = [
        [form for node in leaf.lineage for form in (*node.asked, node.spellings[0])]
        for leaf in reversed(tree.nodes)
        if not leaf.children
    ]
    nearest = max(earlier, key=lambda other: _shared(other, forms), default=[])
    place = _shared(nearest, forms)
    if place == len(forms):
        return BRANCH
    if not any(form.role == "assistant" for form in forms):
        name = "new_conversation"
    elif place < len(nearest) and nearest[place].role == forms[place].role == "assistant":
        name = "rewritten_turn"
    else:
        name = "edited_history"
    if place == len(nearest):
        return Cause(name, f"the request has messages of its own from messages[{place}]")
    return Cause(name, f"messages[{place}] {_contrast(_text(nearest[place]), _text(forms[place]))}")


def _shared(one: Sequence[object], other: Sequence[object]) -> int:
    return sum(takewhile(bool, map(eq, one, other)))


def _text(form: Form) -> str:
    return f"{form.role}: {form.text}{form.calls}"


def _contrast(was: str, now: str) -> str:
    place = _shared(was, now)
    start, end = max(0, place - _SHOWN), place + _SHOWN
    old, new = (
        "…" * bool(start) + text[start:end] + "…" * (end < len(text)) for text in (was, now)
    )
    return f"changed from {old!r} to {new!r}"
