"""Tells the user what a task's agent does that they may not expect.

At the endpoint, that is a parameter that is not honoured, or a request that begins a new sequence.
"""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from rolloutd.chat.turn_gaps import shared_length
from rolloutd.config.task import Task
from rolloutd.inference import metrics
from rolloutd.inference.endpoint.tree import Form, Question, Tree

log = logging.getLogger(__name__)

_SHOWN = 40  # Characters, on each side of a difference.


class Cause(NamedTuple):
    name: str
    detail: str

    def __str__(self) -> str:
        """As `Sequence.cause` has it."""
        return f"{self.name}: {self.detail}"


BRANCH = Cause("branch", "an earlier request went on from the same place")
REASONING = Cause("reasoning", "the template does not show earlier reasoning as it was sampled")


class Notices:
    """An agent does the same in every rollout, so each kind is logged once, and always counted."""

    def __init__(self, task: Task) -> None:
        self._task_name = task.name
        self._sampling = task.sampling.model_dump()
        self._logged: set[str] = set()

    def of_ignored(self, parameters: Mapping[str, Any]) -> None:
        """A parameter that agrees with the task's sampling needs no notice."""
        for name, value in parameters.items():
            if value != self._sampling.get(name):
                metrics.IGNORED_PARAMETERS.labels(self._task_name, name).inc()
                self.log_once(name, f"the parameter '{name}' ({value!r:.80}) is not honoured")

    def of_new_sequence(self, cause: Cause) -> None:
        self.log_once(cause.name, f"a request began a new sequence ({cause.name}): {cause.detail}")

    def log_once(self, kind: str, text: str) -> None:
        if kind not in self._logged:
            self._logged.add(kind)
            log.warning("task %s: %s. More of this kind are not logged.", self._task_name, text)


def cause_of(question: Question, tree: Tree) -> Cause:
    """For a request that continues no turn: where it first differs from the earlier ones."""
    if (turn := tree.place_of(question, with_any_tools=True).parent) is not None:
        return Cause("changed_tools", f"the tools {_contrast(turn.tools, question.tools)}")
    forms, prefixes = question.forms, tree.prefixes_of(question)
    place, was = len(prefixes) - 1, next(reversed(prefixes[-1].longer), None)
    if place == len(forms):
        return BRANCH
    if not any(form.role == "assistant" for form in forms):
        name = "new_conversation"
    elif was and was.role == forms[place].role == "assistant":
        name = "rewritten_turn"
    else:
        name = "edited_history"
    if was is None:
        return Cause(name, f"the request has messages of its own from messages[{place}]")
    return Cause(name, f"messages[{place}] {_contrast(_text(was), _text(forms[place]))}")


def _text(form: Form) -> str:
    return f"{form.role}: {form.text}{form.calls}"


def _contrast(was: str, now: str) -> str:
    place = shared_length(was, now)
    start, end = max(0, place - _SHOWN), place + _SHOWN
    old, new = (
        "…" * bool(start) + text[start:end] + "…" * (end < len(text)) for text in (was, now)
    )
    return f"changed from {old!r} to {new!r}"
