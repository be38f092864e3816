"""The query language: its tree, and the parser that is the only way to get one."""

import math
import operator
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import msgspec

from rolloutd.buffer.state.status import Status
from rolloutd.core import limits
from rolloutd.errors import InvalidRequest, LimitExceeded
from rolloutd.history.layout import Outcome

Value = str | float | None
"""Numbers are floats, which hold every id exactly. None is a field that is unset."""

FIELDS = (
    *("group_id", "task_name", "status", "staleness", "reward_mean", "response_tokens"),
    *("attempts", "created_at", "train_step", "row", "epoch"),
)
_PAST_TEXTS = (
    "branch",
    "entry",
    "outcome",
    "group_status",
    "data_source",
    "finish_reason",
    "origin",
)
HISTORY_FIELDS = (*FIELDS, "step", "model_step", "rollout_id", "reward", *_PAST_TEXTS)
TEXT_FIELDS = ("task_name", "status", *_PAST_TEXTS)
_MAY_BE_UNSET = ("reward_mean", "train_step", "reward")
_CHOICES = {"status": list(Status), "group_status": list(Status), "outcome": get_args(Outcome)}

_ORDERINGS: dict[str, Callable[..., bool]]
_ORDERINGS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
_MEMBERSHIPS = ("$eq", "$ne", "$in", "$not_in")


@dataclass(frozen=True)
class Test:
    """A condition on one field."""

    field: str
    operator: str  # "$in", "$not_in", or an ordering, which has one value.
    values: frozenset[Value]

    def holds(self, own: Value) -> bool:
        if compare := _ORDERINGS.get(self.operator):
            return own is not None and compare(own, *self.values)
        return (own in self.values) == (self.operator == "$in")

    @property
    def only_asks_if_set(self) -> bool:
        return self.operator == "$not_in" and self.values <= {None}


@dataclass(frozen=True)
class And:
    terms: tuple["Query", ...]


@dataclass(frozen=True)
class Or:
    terms: tuple["Query", ...]


Query = Test | And | Or


class Order(NamedTuple):
    field: str
    descending: bool = False


def parse_order(text: str, fields: Collection[str]) -> Order:
    """A field's name, with a "-" before it for descending."""
    if (field := text.removeprefix("-")) not in fields:
        raise InvalidRequest(
            f"cannot order by {text!r:.60}; the choices are {', '.join(fields)}, "
            "each with or without a '-' before it"
        )
    return Order(field, descending=field != text)


def parse_json(text: str, *, of_history: bool = False) -> Query:
    try:
        return parse(msgspec.json.decode(text.strip() or "{}"), of_history=of_history)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequest(f"the query is not JSON: {error}") from None
    except RecursionError:
        raise _too_deep() from None


def parse(where: Any, *, of_history: bool = False) -> Query:
    return _Parser(HISTORY_FIELDS if of_history else FIELDS).query(where, depth=1)


class _Parser:
    def __init__(self, fields: Collection[str]) -> None:
        self._fields, self._terms = fields, 0

    def query(self, where: Any, depth: int) -> Query:
        self._count(1)
        if depth > limits.QUERY_DEPTH:
            raise _too_deep()
        if not isinstance(where, dict):
            raise InvalidRequest(f"a query must be a JSON object, not {where!r:.60}")
        return And(tuple(term for key in where for term in self._clause(key, where[key], depth)))

    def _clause(self, key: str, content: Any, depth: int) -> Iterable[Query]:
        if key in ("$and", "$or"):
            terms = tuple(self.query(term, depth + 1) for term in _list(key, content))
            return [And(terms) if key == "$and" else Or(terms)]
        if key not in self._fields:
            raise _unknown(f"unknown field {key!r:.60}", (*self._fields, "$and", "$or"))
        if content == {}:
            raise _unknown(f"{key} has no operator", _operators(key))
        tests = content if isinstance(content, dict) else {"$eq": content}
        return [self._test(key, name, operand) for name, operand in tests.items()]

    def _test(self, field: str, name: str, operand: Any) -> Query:
        if name not in _operators(field):
            raise _unknown(f"{field} has no operator {name!r:.60}", _operators(field))
        if name in _MEMBERSHIPS:
            values = _list(name, operand) if name.endswith("in") else [operand]
            self._count(len(values))
            members = frozenset(_value(field, value) for value in values)
            return Test(field, "$in" if name in ("$eq", "$in") else "$not_in", members)
        if name in _ORDERINGS:
            self._count(1)
            return Test(field, name, frozenset([_number(field, operand)]))
        if len(ends := _list(name, operand)) != 2:
            raise InvalidRequest("$between takes a list of two numbers: the lowest and the highest")
        return And((self._test(field, "$gte", ends[0]), self._test(field, "$lte", ends[1])))

    def _count(self, terms: int) -> None:
        self._terms += terms
        if self._terms > limits.QUERY_TERMS:
            raise LimitExceeded(f"the query has more than {limits.QUERY_TERMS} terms and values")


def _operators(field: str) -> tuple[str, ...]:
    return _MEMBERSHIPS if field in TEXT_FIELDS else (*_MEMBERSHIPS, *_ORDERINGS, "$between")


def _value(field: str, value: Any) -> Value:
    if field in _CHOICES and value not in _CHOICES[field]:
        raise _unknown(f"unknown {field} {value!r:.60}", _CHOICES[field])
    if field not in TEXT_FIELDS:
        return None if value is None and field in _MAY_BE_UNSET else _number(field, value)
    if not isinstance(value, str):
        raise InvalidRequest(f"{field} takes text, not {value!r:.60}")
    return value


def _number(field: str, value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < math.ldexp(1, 1023):
        raise InvalidRequest(f"{field} takes a finite number, not {value!r:.60}")
    return float(value)


def _list(name: str, content: Any) -> list[Any]:
    if not isinstance(content, list):
        raise InvalidRequest(f"{name} takes a list, not {content!r:.60}")
    return content


def _unknown(problem: str, choices: Iterable[str]) -> InvalidRequest:
    return InvalidRequest(f"{problem}; the choices are {', '.join(choices)}")


def _too_deep() -> LimitExceeded:
    return LimitExceeded(f"the query is nested more than {limits.QUERY_DEPTH} deep")
