"""The order in which a task's rows are visited. It depends only on the seed and the cursor.

A row that was added is visited next, ahead of the rest of that pass. From the following pass on, it
is shuffled with the others.
"""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from rolloutd.buffer.state.records import Cursor
from rolloutd.config.task import Dataset


class Visit(NamedTuple):
    row: int
    epoch: int
    after: Cursor


class Passes:
    def __init__(self, dataset: Dataset, file_rows: int) -> None:
        self._dataset = dataset
        self._file_rows = file_rows
        self._order: tuple[int, NDArray[np.int64]] | None = None

    def next_visit(self, cursor: Cursor, added_rows: int) -> Visit | None:
        """None once the dataset has ended. This blocks at the start of a pass, to shuffle it."""
        epoch, last_epoch = cursor.epoch, (self._dataset.epochs or np.inf) - 1
        if cursor.added_visited < added_rows:
            after = replace(cursor, added_visited=cursor.added_visited + 1)
            if epoch > last_epoch:  # No pass has begun. One will if `epochs` is raised.
                after = replace(after, added_shuffled=after.added_visited)
            return Visit(self._file_rows + cursor.added_visited, int(min(epoch, last_epoch)), after)
        if epoch > last_epoch:
            return None
        if self._dataset.is_endless:
            more, position = divmod(cursor.position + 1, self._file_rows)
            after = replace(cursor, epoch=epoch + more, position=position)
            return Visit(cursor.position, epoch, after)
        order = self._order_of(epoch, self._file_rows + cursor.added_shuffled)
        if cursor.position + 1 < len(order):
            after = replace(cursor, position=cursor.position + 1)
        else:
            after = replace(cursor, epoch=epoch + 1, position=0, added_shuffled=added_rows)
        return Visit(order.item(cursor.position), epoch, after)

    def _order_of(self, epoch: int, rows: int) -> NDArray[np.int64]:
        known = self._order
        if known is None or (known[0], len(known[1])) != (epoch, rows):
            order = np.arange(rows)
            if self._dataset.shuffle:
                # Unlike Generator, RandomState gives the same order in every numpy release.
                np.random.RandomState([self._dataset.seed, epoch]).shuffle(order)
            known = self._order = epoch, order
        return known[1]
