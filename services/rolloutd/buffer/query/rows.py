"""Pages of a task's rows, ordered by their history. This blocks."""

import numpy as np

from rolloutd.buffer.query.syntax import Order
from rolloutd.buffer.state.prompt_table import PromptTable
from rolloutd.buffer.state.row_history import RowHistory, as_array, read_row

# Each figure, and the count that must be above 0 for a row to have it.
_KNOWN_BY = {
    "pass_rate": "judged_groups",
    "reward_mean": "judged_groups",
    "response_tokens_mean": "finished_groups",
    "last_step": "last_step",
}
PROMPT_FIELDS = ("row", "rollouts", "failed_groups", "retired", *_KNOWN_BY)


def find_rows(
    table: PromptTable, rows: int, order: Order, page: slice
) -> list[tuple[int, RowHistory]]:
    """Rows that lack the figure come last, and equal ones in the rows' order.

    Pass a copy of the table, as its waiting outcomes are folded in.
    """
    table.fold()
    if order.field == "row":
        found = list(range(rows)[:: -1 if order.descending else 1][page])
    else:
        histories = as_array(table.pages, range(rows))
        keys = histories[order.field].astype(np.float64) * (-1 if order.descending else 1)
        if count := _KNOWN_BY.get(order.field):
            keys[histories[count] == 0] = np.inf
        found = np.argsort(keys, kind="stable")[page].tolist()
    return [(row, read_row(table.pages, row)) for row in found]
