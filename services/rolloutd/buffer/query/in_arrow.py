"""Queries on a checkpoint's `groups.parquet`, with no service running."""

from functools import reduce
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rolloutd.buffer.checkpoints.tables import GROUPS_FILE
from rolloutd.buffer.query.syntax import FIELDS, TEXT_FIELDS, Member, Ordering, Query, visit

_ORDERINGS = {"$gt": "greater", "$gte": "greater_equal", "$lt": "less", "$lte": "less_equal"}


def find_in_checkpoint(folder: Path, query: Query) -> pa.Table:
    """The summaries of the groups that match, in the order of their ids. It reads no tokens."""
    table = pq.read_table(folder / GROUPS_FILE, columns=[*FIELDS, "error"])
    return table.filter(visit(query, _Masker(table))).sort_by("group_id")


class _Masker:
    """Gives each node a column of booleans, none of them null."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table

    def member(self, node: Member) -> Any:
        column = self._column(node.field)
        # Adding 0 turns -0.0 into 0.0, which `is_in` would hold apart.
        values = [value + 0 if isinstance(value, float) else value for value in node.values]
        found = pc.is_in(column, pa.array(values, column.type), skip_nulls=False)
        return pc.invert(found) if node.negated else found

    def ordering(self, node: Ordering) -> Any:
        compare = getattr(pc, _ORDERINGS[node.operator])
        return compare(self._column(node.field), node.value).fill_null(False)

    def all_of(self, terms: list[Any]) -> Any:
        return reduce(pc.and_, terms, pa.repeat(True, len(self._table)))

    def any_of(self, terms: list[Any]) -> Any:
        return reduce(pc.or_, terms, pa.repeat(False, len(self._table)))

    def _column(self, field: str) -> Any:
        column = self._table[field]
        return column if field in TEXT_FIELDS else column.cast(pa.float64())
