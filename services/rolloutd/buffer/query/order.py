"""The order of a query's results: a field's name, with a "-" before it for descending."""

from collections.abc import Collection
from typing import NamedTuple

from rolloutd.errors import InvalidRequest


class Order(NamedTuple):
    field: str
    descending: bool = False


def parse_order(text: str, fields: Collection[str]) -> Order:
    if (field := text.removeprefix("-")) not in fields:
        raise InvalidRequest(
            f"cannot order by {text!r:.60}; the choices are {', '.join(fields)}, "
            "each with or without a '-' before it"
        )
    return Order(field, descending=field != text)
