"""The turns of one rollout, each under the turn that it follows, and where a request belongs.

A client sends its whole conversation each time, in its own spelling. So messages are compared by
their `Form`, which leaves out what clients change without meaning to.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from rolloutd.chat import Message
from rolloutd.inference.endpoint.exchange import ChatRequest, Reply
from rolloutd.inference.rollouts.turns import RecordedTurn


class Form(NamedTuple):
    """A message without its reasoning, its ids, its JSON's spelling or white space at its ends."""

    role: str
    text: str
    calls: str


def form_of(message: Message, before: str = "", after: str = "") -> Form:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    content = message["content"]
    if not isinstance(content, str):
        content = "".join(part.get("text") or f"<{part.get('digest', '')}>" for part in content)
    text = f"{before}{content}{after}".strip()
    return Form(message["role"], text, json.dumps(calls, sort_keys=True) if calls else "")


def encoded_form_of(message: Message) -> tuple[Form, bytes]:
    return (form := form_of(message)), json.dumps(form).encode()


class Question:
    """One of the turns that a request asks for, ready to be compared."""

    def __init__(
        self, request: ChatRequest, forms: Sequence[tuple[Form, bytes]], choice: int
    ) -> None:
        """`forms` has `encoded_form_of` each message."""
        self.request, self._choice = request, choice
        self.forms, self._encoded = map(list, zip(*forms, strict=True))
        self.tools = json.dumps(request.tools, sort_keys=True)

    @cached_property
    def digest(self) -> str:
        """It is stored in journals. Two requests that share it ask for the same turn."""
        own = self.request
        parts = [self.tools, own.may_call, own.prefill, own.stop, own.max_tokens]
        if any(rarer := (own.tool_rule, own.format_rule, self._choice)):
            parts += rarer
        if own.role:
            parts.append(own.role)
        # The JSON of `[forms, *parts]`.
        text = b"[[%b], %b" % (b", ".join(self._encoded), json.dumps(parts)[1:].encode())
        return hashlib.blake2b(text, digest_size=12).hexdigest()


@dataclass(eq=False, kw_only=True)
class Node:
    """A turn that a client has been given."""

    turn: RecordedTurn
    parent: "Node | None"
    before: "Prefix"  # All the messages that it followed.
    tools: str
    format_rule: str
    asked: Sequence[Form]  # The messages between the parent and this turn.
    messages: Sequence[Message]  # Those, and then this turn as it was sampled.
    reply: Reply
    spellings: list[Form]  # The forms in which the client may send the turn back.
    call_ids: list[str]
    was_sent_back: bool = False
    children: list["Node"] = field(default_factory=list)

    @property
    def lineage(self) -> list["Node"]:
        """From its root to itself."""
        nodes = [self]
        while parent := nodes[-1].parent:
            nodes.append(parent)
        return nodes[::-1]

    def likeness(self, message: Message, form: Form) -> int:
        """0 if the message is not this turn. Among turns of the same words, the highest wins.

        Some clients tidy a turn's arguments or drop its words. So the first time that the turn
        comes back, the ids of its calls are proof enough. A change after that is an edit.
        """
        has_ids = bool(self.call_ids) and _call_ids(message) == self.call_ids
        if form not in self.spellings and (self.was_sent_back or not has_ids):
            return 0
        has_reasoning = message.get("reasoning_content") == self.reply.reasoning
        return 1 + (form in self.spellings) + has_ids + has_reasoning


def _call_ids(message: Message) -> list[str]:
    return [call["id"] for call in message.get("tool_calls", ())]


@dataclass(eq=False, slots=True)
class Prefix:
    """Messages with which a conversation has begun."""

    roots: list[Node] = field(default_factory=list)  # The turns that begin a sequence after them.
    longer: dict[Form, "Prefix"] = field(default_factory=dict)  # By the next message, newest last.

    def extended(self, forms: Iterable[Form]) -> "Prefix":
        prefix = self
        for form in forms:
            longer = prefix.longer.pop(form, None) or Prefix()
            prefix.longer[form], prefix = longer, longer
        return prefix


class Place(NamedTuple):
    parent: Node | None  # The turn that a request continues.
    known: int  # How many of its messages lead up to the end of that turn.


class Tree:
    def __init__(self) -> None:
        self._start = Prefix()

    def add(self, turn: RecordedTurn, question: Question, place: Place, reply: Reply) -> Node:
        message, prefill = reply.message, question.request.prefill
        # A client may join the turn to its prefill, and may put the stop string back.
        spellings = [form_of(message, prefill, after) for after in ("", reply.stop_string or "")]
        start = place.parent.before if place.parent else self._start
        before = start.extended(question.forms[max(0, place.known - 1) :])
        node = Node(
            turn=turn,
            parent=place.parent,
            before=before,
            tools=place.parent.tools if place.parent else question.tools,
            format_rule=question.request.format_rule,
            asked=question.forms[place.known :],
            messages=[*question.request.messages[place.known :], message],
            reply=reply,
            spellings=spellings,
            call_ids=_call_ids(message),
        )
        before.extended(spellings[:1])
        (place.parent.children if place.parent else before.roots).append(node)
        return node

    def prefixes_of(self, question: Question) -> list[Prefix]:
        """Those that it shares with any conversation, from the empty one to the longest."""
        prefixes = [self._start]
        for form in question.forms:
            if not (longer := prefixes[-1].longer.get(form)):
                break
            prefixes.append(longer)
        return prefixes

    def place_of(self, question: Question, *, with_any_tools: bool = False) -> Place:
        """A request continues a turn if that is its last one, and all before it is unchanged."""
        forms = question.forms
        known = next((n for n in range(len(forms), 0, -1) if forms[n - 1].role == "assistant"), 0)
        roots = [
            root
            for prefix in self.prefixes_of(question)[:known]
            for root in prefix.roots
            if with_any_tools or root.tools == question.tools
        ]
        found = [
            # Among turns that are alike in every way, each is continued once before any is twice.
            ((likeness, not node.was_sent_back, node.turn.number), node)
            for node, end, likeness in _matches(roots, question)
            if end == known
        ]
        return Place(max(found)[1], known) if found else Place(None, 0)

    def note_sent_back(self, question: Question, place: Place) -> None:
        """The spelling in which a turn first comes back is the one that later requests repeat."""
        if (turn := place.parent) and not turn.was_sent_back:
            turn.was_sent_back = True
            turn.spellings.insert(0, question.forms[place.known - 1])


def _matches(roots: Sequence[Node], question: Question) -> Iterator[tuple[Node, int, int]]:
    """Each turn that the request holds with all before it, the place after it, and how alike."""
    forms, messages = question.forms, question.request.messages
    ahead = [(root, 0, 0) for root in roots]
    while ahead:
        node, start, total = ahead.pop()
        end = start + len(node.asked)
        if end >= len(forms) or forms[start:end] != node.asked:
            continue
        if likeness := node.likeness(messages[end], forms[end]):
            yield node, end + 1, total + likeness
            ahead += [(child, end + 1, total + likeness) for child in node.children]
