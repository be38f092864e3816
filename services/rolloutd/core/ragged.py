"""A column whose entries differ in length."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np


@dataclass(frozen=True, eq=False)
class Ragged:
    """A list of up to 4,096 numbers for each token, such as the ids that it was sampled from.

    Attributes:
        values: All the lists, end to end in the order of their tokens.
        lengths: The length of each token's list. In `Tensors`, it is shaped like `input_ids`.
    """

    values: Any
    lengths: Any

    @classmethod
    def of_ids(cls, lists: Collection[Collection[int]]) -> Self:
        """From a list of ids for each token."""
        lengths = np.fromiter(map(len, lists), np.int32)
        return cls(np.fromiter(chain.from_iterable(lists), np.int32, lengths.sum()), lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, tokens: slice) -> Self:
        """The lists of a sequence's tokens from one place to another."""
        if not isinstance(tokens, slice) or tokens.step is not None:
            raise TypeError("a Ragged takes a slice with no step. tolist() gives each token's list")
        start = int(np.sum(self.lengths[: tokens.start or 0]))
        lengths = self.lengths[tokens]
        return type(self)(self.values[start : start + int(np.sum(lengths))], lengths)

    @property
    def dtype(self) -> Any:
        """That of `values`."""
        return self.values.dtype

    def astype(self, dtype: Any, *, copy: bool = True) -> Self:
        """The same with `values` of another numpy type."""
        return type(self)(self.values.astype(dtype, copy=copy), self.lengths)

    def tolist(self) -> list[list[Any]]:
        """Each token's list, in order."""
        values, ends = self.values.tolist(), self.lengths.flatten().cumsum(0).tolist()
        return [values[start:end] for start, end in pairwise([0, *ends])]
