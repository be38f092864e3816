"""Finds the groups that match a query, in the live run or in a checkpoint. It reads no tokens."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import pyarrow.parquet as pq

from rolloutd.buffer.checkpoints.tables import GROUPS_FILE
from rolloutd.buffer.query.syntax import FIELDS, And, Or, Order, Query, Test
from rolloutd.buffer.state.records import GroupRecord
from rolloutd.buffer.state.staleness import staleness
from rolloutd.core.results import GroupSummary

T = TypeVar("T")
Getter = Callable[[str], Callable[[T], Any]]  # Gives the function that reads a field.

_GROUPS_A_TURN = 1_000  # Then the event loop serves others.


def select(query: Query, groups: list[T], getter: Getter[T]) -> list[T]:
    """Those that match, in the same order."""
    match query:
        case Test():
            get, holds = getter(query.field), query.holds
            return [group for group in groups if holds(get(group))]
        case And(terms):
            for term in terms:
                groups = select(term, groups, getter)
            return groups
        case Or(terms):
            found = {id(group) for term in terms for group in select(term, groups, getter)}
            return [group for group in groups if id(group) in found]


def record_getter(next_step: int) -> Getter[GroupRecord]:
    def getter(field: str) -> Callable[[GroupRecord], Any]:
        if field == "staleness":
            return lambda group: staleness(group, next_step)
        return attrgetter("tokens" if field == "response_tokens" else field)

    return getter


async def find_ids(
    records: Mapping[int, GroupRecord], query: Query, order: Order, next_step: int
) -> list[int]:
    """Groups that lack the order's field come last, and equal ones in the order of their ids.

    An evaluation's groups are its own, so no query finds them, and no edit can take one from it.
    """
    named, getter = _named_ids(query), record_getter(next_step)
    # Records are frozen, so this list is the run at one moment.
    groups = (
        list(records.values()) if named is None else list(filter(None, map(records.get, named)))
    )
    get, values = getter(order.field), dict[int, Any]()
    for start in range(0, len(groups), _GROUPS_A_TURN):
        trained = [one for one in groups[start : start + _GROUPS_A_TURN] if one.policy.trained]
        found = select(query, trained, getter)
        values |= {group.group_id: get(group) for group in found}
        await asyncio.sleep(0)
    known = sorted(group_id for group_id, value in values.items() if value is not None)
    known.sort(key=values.__getitem__, reverse=order.descending)
    return known + sorted(group_id for group_id, value in values.items() if value is None)


def _named_ids(query: Query) -> frozenset[Any] | None:
    """The only ids that can match, if the query lists them, as `get_groups` does."""
    terms = query.terms if isinstance(query, And) else ()
    tests = (term for term in terms if isinstance(term, Test) and term.operator == "$in")
    return next((test.values for test in tests if test.field == "group_id"), None)


def only_ids(query: Query) -> frozenset[Any]:
    """The ids that the query lists, if it asks for nothing else."""
    has_one_term = isinstance(query, And) and len(query.terms) == 1
    return (_named_ids(query) if has_one_term else None) or frozenset()


def find_in_checkpoint(folder: Path, query: Query) -> list[GroupSummary]:
    """In the order of their ids."""
    table = pq.read_table(folder / GROUPS_FILE, columns=[*FIELDS, "error"]).sort_by("group_id")
    saved = [GroupSummary(**row) for row in table.to_pylist()]
    return [replace(one, error=one.error or None) for one in select(query, saved, attrgetter)]


def selects_step(query: Query, step: int | None) -> bool | None:
    """Whether the query asks for this `train_step`. None if it does not choose among steps."""
    if isinstance(query, Test):
        chooses = query.field == "train_step" and not query.only_asks_if_set
        return query.holds(step) if chooses else None
    answers = [selects_step(term, step) for term in query.terms]
    if isinstance(query, And):
        return False if False in answers else (True in answers or None)
    return True if True in answers else (None if None in answers else False)
