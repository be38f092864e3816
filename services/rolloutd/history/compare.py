"""Sets two runs or branches side by side. This blocks.

Only like is compared with like: the steps that both have made, without those that they share.
Filtered groups count as delivered ones do, since a filter hides just the prompts that are all right
or all wrong. Means are weighted for thinning.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from rolloutd.errors import InvalidRequest
from rolloutd.history.layout import Branch
from rolloutd.history.reading import Condition, Reading

_SPANS = 20
_JUDGED = Condition("outcome IN ('delivered', 'filtered', 'evaluated')")
_TRAINED = Condition("outcome <> 'evaluated'")
_FIGURES = """count(*) AS rollouts, weighted_avg(reward, weight) AS reward_mean,
    weighted_avg(response_tokens, weight) AS response_tokens_mean,
    weighted_avg(coalesce(finish_reason <> 'stop', false)::INTEGER, weight) AS truncated_share"""
# Two runs may order a dataset differently, or give it another system prompt.
_PROMPT = """coalesce(try(messages_json ->> '$[#-1].content'), 'row ' || "row")"""


class Side(NamedTuple):
    reading: Reading
    branch: Branch


@dataclass(frozen=True)
class Figures:
    rollouts: int
    reward_mean: float | None
    response_tokens_mean: float | None
    truncated_share: float | None


@dataclass(frozen=True)
class Pair:
    """`name` is a task, a span of steps, or the start of a prompt's last message."""

    name: str
    a: Figures | None
    b: Figures | None
    task_name: str = ""
    row: int | None = None


@dataclass(frozen=True)
class Comparison:
    """`prompts` are those that changed most, of the `common_prompts` that both have judged."""

    a: str
    b: str
    first_step: int
    last_step: int
    tasks: list[Pair]
    steps: list[Pair]
    evaluations: list[Pair]
    common_prompts: int
    prompts: list[Pair]


def compare(a: Side, b: Side, where: Condition, shown: int) -> Comparison:
    first, last = _fork(a, b), min(map(_last_step, (a, b)))
    if first > last:
        raise InvalidRequest(
            f"there is no step that both have made on their own: they part at step {first}, and "
            f"the shorter has reached step {last}"
        )
    steps = {"first": first, "last": last}
    where &= _JUDGED & Condition("train_step BETWEEN $first AND $last", steps)

    def pairs(key: str, only: Condition, **shown: str) -> Iterator[tuple[dict[str, Any], Any, Any]]:
        """For each key, in order: one side's row, and each side's figures."""
        found: list[dict[Any, Any]] = []
        for reading, branch in a, b:
            own = only & reading.line(branch.branch)
            more = "".join(f', any_value({sql}) AS "{name}"' for name, sql in shown.items())
            sql = f"SELECT {key} AS key, {_FIGURES}{more} FROM stored WHERE {own.sql} GROUP BY 1"
            found.append({row["key"]: row for row in reading.select(sql, own.parameters)})
        for name in sorted(found[0].keys() | found[1].keys()):
            of_a, of_b = (side.get(name) for side in found)
            yield of_a or of_b or {}, _figures(of_a), _figures(of_b)

    width = math.ceil((last - first + 1) / _SPANS)
    spans = []
    for row, *both in pairs(f"train_step - (train_step - $first) % {width}", where & _TRAINED):
        start, end = row["key"], min(row["key"] + width - 1, last)
        spans.append(Pair(f"{start} to {end}" if end > start else str(start), *both))
    prompts = [
        Pair(row["text"], x, y, row["task_name"], row["row"])
        for row, x, y in pairs(
            f"md5_number(concat_ws(chr(0), task_name, label_json, {_PROMPT}))",
            where & Condition("reward IS NOT NULL"),
            text=f"left({_PROMPT}, 200)",
            task_name="task_name",
            row='"row"',
        )
        if x and y
    ]
    evaluated = where & Condition("outcome = 'evaluated'")
    return Comparison(
        a.branch.branch,
        b.branch.branch,
        first,
        last,
        tasks=[Pair(row["key"], x, y) for row, x, y in pairs("task_name", where & _TRAINED)],
        steps=spans,
        evaluations=[
            Pair(str(row["key"][1]), x, y, row["key"][0])
            for row, x, y in pairs("(task_name, model_step)", evaluated)
        ],
        common_prompts=len(prompts),
        prompts=sorted(filter(_change, prompts), key=lambda one: -_change(one))[:shown],
    )


def _figures(row: dict[str, Any] | None) -> Figures | None:
    return Figures(**{name: row[name] for name in Figures.__annotations__}) if row else None


def _change(pair: Pair) -> float:
    a, b = (side.reward_mean or 0 if side else 0 for side in (pair.a, pair.b))
    return round(abs(a - b), 9)


def _fork(a: Side, b: Side) -> int:
    """The first step that is not one and the same in both."""
    if a.reading.store.root != b.reading.store.root:
        return max(a.branch.lineage[0][1], b.branch.lineage[0][1])
    if not (apart := set(a.branch.lineage) ^ set(b.branch.lineage)):
        raise InvalidRequest(f"both sides are the branch {a.branch.branch}")
    return min(first_step for _, first_step in apart)


def _last_step(side: Side) -> int:
    steps = side.reading.notes().along(side.branch).steps
    return max((step.train_step for step in steps), default=0)
