"""Queries on the live run. The status sets narrow them, and records answer the rest."""

import math
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from rolloutd.buffer.query.order import Order
from rolloutd.buffer.query.syntax import ORDERINGS, TEXT_FIELDS, Member, Ordering, Query, visit
from rolloutd.buffer.state.records import GroupRecord
from rolloutd.buffer.state.staleness import staleness
from rolloutd.buffer.state.status import Status
from rolloutd.buffer.store.reader import Reader

_RECORDS_A_READ = 500

Place = tuple[str, Status]  # One status set.


@dataclass(frozen=True)
class Search:
    """Where matches can be, and the test that a record there must also pass, if any."""

    places: frozenset[Place]
    test: Callable[[GroupRecord], bool] | None = None
    low: float = -math.inf  # Bounds on the id, which narrow the read. `test` checks them too.
    high: float = math.inf

    def matches(self, group: GroupRecord) -> bool:
        in_place = (group.task_name, group.status) in self.places
        return in_place and (self.test is None or self.test(group))


def plan_search(query: Query, task_names: Iterable[str], next_step: int) -> Search:
    places = frozenset((name, status) for name in task_names for status in Status)
    return visit(query, _Planner(places, next_step))


async def find_ids(reader: Reader, search: Search) -> list[int]:
    if search.test is None:
        return await reader.group_ids(search.places, search.low, search.high)
    return [group.group_id async for group in _matches(reader, search)]


async def find_in_order(reader: Reader, search: Search, order: Order, next_step: int) -> list[int]:
    """Groups that lack the field come last, and equal ones in the order of their ids."""
    get = _getter(order.field, next_step)
    values = {group.group_id: get(group) async for group in _matches(reader, search)}
    known = [group_id for group_id, value in values.items() if value is not None]
    known.sort(key=values.__getitem__, reverse=order.descending)
    return known + [group_id for group_id, value in values.items() if value is None]


async def _matches(reader: Reader, search: Search) -> AsyncIterator[GroupRecord]:
    ids = await reader.group_ids(search.places, search.low, search.high)
    for start in range(0, len(ids), _RECORDS_A_READ):
        for group in await reader.groups(ids[start : start + _RECORDS_A_READ]):
            if search.matches(group):
                yield group


def _getter(field: str, next_step: int) -> Callable[[GroupRecord], Any]:
    if field == "staleness":
        return lambda group: staleness(group, next_step)
    return attrgetter("tokens" if field == "response_tokens" else field)


class _Planner:
    def __init__(self, everywhere: frozenset[Place], next_step: int) -> None:
        self._everywhere = everywhere
        self._next_step = next_step

    def member(self, node: Member) -> Search:
        def holds(value: Any) -> bool:
            return (value in node.values) != node.negated

        if node.field in TEXT_FIELDS:
            part = TEXT_FIELDS.index(node.field)
            return Search(frozenset(place for place in self._everywhere if holds(place[part])))
        get, bounds = _getter(node.field, self._next_step), {}
        if node.field == "group_id" and node.values and not node.negated:
            ids = [value for value in node.values if isinstance(value, float)]
            bounds = {"low": min(ids), "high": max(ids)}
        return Search(self._everywhere, lambda group: holds(get(group)), **bounds)

    def ordering(self, node: Ordering) -> Search:
        get, compare = _getter(node.field, self._next_step), ORDERINGS[node.operator]

        def test(group: GroupRecord) -> bool:
            return (value := get(group)) is not None and compare(value, node.value)

        end = "low" if node.operator.startswith("$g") else "high"
        return Search(
            self._everywhere, test, **{end: node.value} if node.field == "group_id" else {}
        )

    def all_of(self, terms: list[Search]) -> Search:
        tests = [term.test for term in terms if term.test]
        return Search(
            self._everywhere.intersection(*(term.places for term in terms)),
            (lambda group: all(test(group) for test in tests)) if tests else None,
            low=max((term.low for term in terms), default=-math.inf),
            high=min((term.high for term in terms), default=math.inf),
        )

    def any_of(self, terms: list[Search]) -> Search:
        needs_test = any(term.test for term in terms)
        return Search(
            frozenset(place for term in terms for place in term.places),
            (lambda group: any(term.matches(group) for term in terms)) if needs_test else None,
            low=min((term.low for term in terms), default=-math.inf),
            high=max((term.high for term in terms), default=math.inf),
        )
