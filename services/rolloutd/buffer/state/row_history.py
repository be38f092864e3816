"""What the groups of one row have come to, and the pages of fixed size that store it.

`DTYPE` and `PAGE_ROWS` are a stored format.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

PAGE_ROWS = 16  # A change to one row rewrites its page.
RECENT_GROUPS = 8

_FADE = 0.5  # In a mean, each group weighs this much of the one after it.
_FULL_WEIGHT_AT = 32  # A mean of more groups has the same weight, within float32.
_RATE_STEPS = 240  # A byte of `recent` is 1 + rate * _RATE_STEPS. Zeros pad the field.

DTYPE = np.dtype(
    [
        *((name, "<u4") for name in ("rollouts", "failed_groups", "last_step")),
        *((name, "u1") for name in ("judged_groups", "finished_groups")),
        *((name, "<f4") for name in ("pass_rate", "reward_mean", "response_tokens_mean")),
        ("recent", f"S{RECENT_GROUPS}"),
        ("retired", "?"),
    ]
)
EMPTY_PAGE = bytes(PAGE_ROWS * DTYPE.itemsize)

Pages = Mapping[int, bytes]
"""By `row // PAGE_ROWS`. A page whose rows have no history is absent."""


class Outcome(Struct, frozen=True, array_like=True, gc=False):
    """One delivered, filtered or failed group. A failed group has none of the means."""

    group_id: int
    row: int
    train_step: int  # The batch that was being made.
    rollouts: int
    response_tokens_mean: float | None = None
    reward_mean: float | None = None  # None also if the task has no judge.
    pass_rate: float | None = None


class RowHistory(NamedTuple):
    """One row of a page. A mean is valid once its count of groups is above 0."""

    rollouts: int = 0
    failed_groups: int = 0
    last_step: int = 0
    judged_groups: int = 0  # Behind `pass_rate` and `reward_mean`, up to _FULL_WEIGHT_AT.
    finished_groups: int = 0  # Behind `response_tokens_mean`, likewise.
    pass_rate: float = 0.0
    reward_mean: float = 0.0
    response_tokens_mean: float = 0.0
    recent: bytes = b""
    retired: bool = False

    def after(self, outcome: Outcome) -> "RowHistory":
        new = self._replace(
            rollouts=min(self.rollouts + outcome.rollouts, 2**32 - 1),
            last_step=min(outcome.train_step, 2**32 - 1),
        )
        if (tokens := outcome.response_tokens_mean) is None:
            return new._replace(failed_groups=self.failed_groups + 1)
        finished = min(self.finished_groups + 1, _FULL_WEIGHT_AT)
        new = new._replace(
            finished_groups=finished,
            response_tokens_mean=_faded(self.response_tokens_mean, tokens, finished),
        )
        if outcome.pass_rate is None or outcome.reward_mean is None:
            return new
        judged = min(self.judged_groups + 1, _FULL_WEIGHT_AT)
        rate = bytes([1 + round(outcome.pass_rate * _RATE_STEPS)])
        return new._replace(
            judged_groups=judged,
            recent=(self.recent + rate)[-RECENT_GROUPS:],
            pass_rate=_faded(self.pass_rate, outcome.pass_rate, judged),
            reward_mean=_faded(self.reward_mean, outcome.reward_mean, judged),
        )

    def figures(self) -> dict[str, Any]:
        """The fields that users see, with None for what is not known yet."""
        return {
            "rollouts": self.rollouts,
            "failed_groups": self.failed_groups,
            "last_step": self.last_step or None,
            "pass_rate": self.pass_rate if self.judged_groups else None,
            "reward_mean": self.reward_mean if self.judged_groups else None,
            "response_tokens_mean": self.response_tokens_mean if self.finished_groups else None,
        }

    @property
    def recent_pass_rates(self) -> list[float]:
        """Those of the newest judged groups, oldest first."""
        return [(code - 1) / _RATE_STEPS for code in self.recent]


_NO_HISTORY = RowHistory()
_LARGEST = float(np.finfo(np.float32).max)


def read_row(pages: Pages, row: int) -> RowHistory:
    page = pages.get(row // PAGE_ROWS)
    if page is None:
        return _NO_HISTORY
    return RowHistory(*np.frombuffer(page, DTYPE).item(row % PAGE_ROWS))


def page_with(pages: Pages, row: int, history: RowHistory) -> bytes:
    """The row's page, with this history in the row's place."""
    page = bytearray(pages.get(row // PAGE_ROWS, EMPTY_PAGE))
    np.frombuffer(page, DTYPE)[row % PAGE_ROWS] = history
    return bytes(page)


def as_array(pages: Pages, rows: range) -> NDArray[Any]:
    """The history of these rows, which start at the beginning of a page."""
    numbers = range(rows.start // PAGE_ROWS, -(-rows.stop // PAGE_ROWS))
    joined = b"".join([pages.get(number, EMPTY_PAGE) for number in numbers])
    return np.frombuffer(joined, DTYPE)[: len(rows)]


def _faded(mean: float, newest: float, groups: int) -> float:
    weight = (1 - _FADE**groups) / (1 - _FADE)
    return max(-_LARGEST, min(_LARGEST, mean + (newest - mean) / weight))
