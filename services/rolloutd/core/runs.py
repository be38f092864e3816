"""A per-token array of many sequences, such as their masks, which stays run-length encoded."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rolloutd.v1 import rollout_pb2 as pb


@dataclass(frozen=True, eq=False)
class Runs:
    """`values[i]` stands for `lengths[i]` tokens, at least one, and all in one sequence."""

    values: NDArray[Any]
    lengths: NDArray[np.int64]
    sizes: NDArray[np.int64]  # The tokens of each sequence.

    @classmethod
    def of_serialized(cls, messages: Iterable[bytes], sizes: Sequence[int]) -> Self:
        # Protobuf joins the lists of messages that lie end to end.
        joined = pb.Runs.FromString(b"".join(messages))
        values, lengths = (
            np.array(joined.values[:], np.int32),
            np.array(joined.lengths[:], np.int64),
        )
        return cls(values[lengths > 0], lengths[lengths > 0], np.array(sizes, np.int64))

    @classmethod
    def of_arrays(cls, arrays: Sequence[Any]) -> Self:
        sizes = np.array(list(map(len, arrays)), np.int64)
        flat = np.concatenate(arrays or [[]])
        changes = np.flatnonzero(flat[1:] != flat[:-1]) + 1
        edges = np.union1d(changes, np.cumsum([0, *sizes]))
        return cls(flat[edges[:-1]], np.diff(edges), sizes)

    @cached_property
    def rows(self) -> NDArray[np.intp]:
        """For each run, the place of its sequence."""
        return np.searchsorted(np.cumsum(self.sizes), np.cumsum(self.lengths))

    @cached_property
    def arrays(self) -> list[NDArray[Any]]:
        """One for each sequence."""
        return np.split(self.values.repeat(self.lengths), np.cumsum(self.sizes))[:-1]

    def sums(self, values: NDArray[Any] | int) -> NDArray[np.int64]:
        """Takes a whole number for each run, and sums it over the tokens of each sequence."""
        return np.bincount(self.rows, values * self.lengths, len(self.sizes)).astype(np.int64)

    def take(self, rows: Sequence[int]) -> Self:
        first, end = (np.searchsorted(self.rows, rows, side) for side in ("left", "right"))
        counts = end - first
        taken = np.arange(counts.sum()) + np.repeat(end - np.cumsum(counts), counts)
        return type(self)(self.values[taken], self.lengths[taken], self.sizes[list(rows)])

    def laid(self, values: NDArray[Any], gaps: NDArray[np.int64], fill: int) -> NDArray[Any]:
        """Takes a value for each run. `gaps` counts the fills before each sequence, and after."""
        places = np.searchsorted(self.rows, np.arange(len(gaps)))
        return np.insert(values, places, fill).repeat(np.insert(self.lengths, places, gaps))
