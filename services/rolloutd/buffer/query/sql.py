"""Turns a query into a condition on a history's rows. Its values become parameters, never SQL."""

from typing import Any

from rolloutd.buffer.query.syntax import HISTORY_FIELDS, And, Query, Test, Value
from rolloutd.history.reading import STATUS, TRAIN_STEP, Condition

_OF_GROUPS = {"reward_mean": "avg(reward)", "response_tokens": "sum(response_tokens)"}
_OF_ROLLOUTS = ("rollout_id", "reward", "finish_reason")
_COLUMNS = {name: f'"{name}"' for name in HISTORY_FIELDS} | {
    "status": STATUS,
    "train_step": TRAIN_STEP,
    "step": "train_step",
    "created_at": '"at"',
    **_OF_GROUPS,
}
_SIGNS = {"$gt": ">", "$gte": ">=", "$lt": "<", "$lte": "<="}


def as_condition(query: Query) -> Condition:
    parameters: dict[str, Any] = {}
    fields = set()

    def named(value: Value) -> str:
        # A whole number lets DuckDB pass over files by their statistics.
        is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        parameters[name := f"value{len(parameters)}"] = int(value or 0) if is_whole else value
        return f"${name}"

    def compared(test: Test) -> str:
        column = _COLUMNS[test.field]
        if test.operator in _SIGNS:
            return f"{column} {_SIGNS[test.operator]} {named(*test.values)}"
        listed = ", ".join(named(value) for value in test.values if value is not None)
        is_among = f"{column} IN ({listed})" if listed else "false"
        is_among += f" OR {column} IS NULL" * (None in test.values)
        return is_among if test.operator == "$in" else f"({is_among}) IS NOT TRUE"

    def sql(query: Query) -> str:
        if not isinstance(query, Test):
            joiner, empty = (" AND ", "true") if isinstance(query, And) else (" OR ", "false")
            return joiner.join(f"({sql(term)})" for term in query.terms) or empty
        fields.add(query.field)
        if query.field in _OF_GROUPS:
            return f"entry IN (SELECT entry FROM stored GROUP BY entry HAVING {compared(query)})"
        return compared(query)

    return Condition(sql(query), parameters, splits_groups=not fields.isdisjoint(_OF_ROLLOUTS))
