"""What the history's commands print for people."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.text import Text

from rolloutd.cli.output import console, table
from rolloutd.client.progress import printable
from rolloutd.core.results import SearchResult

if TYPE_CHECKING:
    from rolloutd.history.compare import Comparison, Pair
    from rolloutd.history.rescore import Rescored

_SPANS = 20


def print_found(found: SearchResult) -> None:
    if found.incomplete:
        console.print(f"This search is incomplete: {printable(found.incomplete)}")
    for one in found.rollouts:
        reward = "no reward" if one.reward is None else f"reward {one.reward:.3g}"
        ids = f"group {one.group_id}, rollout {one.rollout_id}"
        console.print(f"step {one.step}, {one.task_name}, {ids}: {one.outcome}, {reward}")
        before, match, after = map(printable, (one.before, one.match, one.after))
        console.print(Text.assemble("  ", before, (match, "reverse"), after))
    if found.by_step:
        rows = (
            (name, count, f"{count / _within(found.searched_by_step, span):.1%}")
            for name, span, count in _spans(found.by_step)
        )
        console.print(table(("step", "matches", "share"), rows))
    first = f", the first at step {min(found.by_step)}" if found.by_step else ""
    console.print(f"{found.total} of {sum(found.searched_by_step.values())} rollouts match{first}")


def print_rescored(found: "Rescored") -> None:
    if found.changed:
        headings = ("step", "task", "group", "rollout", "given", "now", "end of the answer")
        rows = (
            (
                d.step,
                d.task_name,
                d.group_id,
                f"{d.rollout_id} {d.role}".strip(),
                d.given,
                d.reward,
                d.answer[-100:],
            )
            for d in found.largest
        )
        console.print(table(headings, rows))
        console.print(table(("step", "changed"), (one[::2] for one in _spans(found.by_step))))
    console.print(f"{found.changed} of {found.judged} rollouts get another reward.")
    if found.given_mean is not None:
        console.print(f"The mean goes from {found.given_mean:.4g} to {found.reward_mean:.4g}.")
    if found.without_tokens:
        console.print(f"For {found.without_tokens} old ones, ids and logprobs were zeros.")
    for cause, count in found.skipped.items():
        console.print(printable(f"{count} were not judged: {cause}"))


def print_comparison(found: "Comparison") -> None:
    console.print(f"A is {found.a}, B is {found.b}: steps {found.first_step} to {found.last_step}")
    _print_pairs(("task",), found.tasks)
    _print_pairs(("step",), found.steps)
    _print_pairs(("eval task", "model step"), found.evaluations)
    console.print(f"Both have judged {found.common_prompts} prompts.")
    _print_pairs(("task", "changed most"), found.prompts)


def _print_pairs(names: Sequence[str], pairs: Sequence["Pair"]) -> None:
    def both(pair: "Pair", name: str, form: str) -> str:
        values = (getattr(side, name, None) for side in (pair.a, pair.b))
        return " | ".join("-" if value is None else format(value, form) for value in values)

    figures = {
        "reward A | B": ("reward_mean", ".3g"),
        "tokens": ("response_tokens_mean", ".0f"),
        "cut off": ("truncated_share", ".0%"),
        "rollouts": ("rollouts", "d"),
    }
    rows = (
        (*(p.task_name, p.name[:80])[-len(names) :], *(both(p, *one) for one in figures.values()))
        for p in pairs
    )
    if pairs:
        console.print(table((*names, *figures), rows))


def _spans(by_step: Mapping[int, int]) -> Iterator[tuple[str, range, int]]:
    """Each step by itself if there are few, and otherwise spans of them."""
    first, last = min(by_step), max(by_step)
    width = 1 if len(by_step) <= _SPANS else math.ceil((last - first + 1) / _SPANS)
    for start in range(first, last + 1, width):
        if count := _within(by_step, span := range(start, min(start + width, last + 1))):
            yield f"{start} to {span[-1]}" if len(span) > 1 else str(start), span, count


def _within(by_step: Mapping[int, Any], span: range) -> int:
    return sum(by_step.get(step, 0) for step in span)
