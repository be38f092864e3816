"""Runs benchmarks, prints their rows of docs/performance.md, and fails if a target is missed."""

import argparse
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    name: str
    measured: str
    against: str
    figure: float
    limit: float | None = None  # None for a row that only informs.
    unit: str = "x"
    at_least: bool = False  # The limit is a floor.
    counts: bool = True  # False if the figure was reached in a way that the target rules out.

    @property
    def missed(self) -> bool:
        if self.limit is None:
            return False
        is_beyond = self.figure < self.limit if self.at_least else self.figure > self.limit
        return is_beyond or not self.counts

    def __str__(self) -> str:
        verdict = "MISSED" if self.missed else "met"
        target = "" if self.limit is None else f"{self.limit:g}{self.unit}: {verdict}"
        cells = (self.name, self.measured, self.against, f"{self.figure:.2f}{self.unit}", target)
        return f"| {' | '.join(cells)} |"


def compared(name: str, seconds: float, other: str, other_s: float, limit: float | None) -> Row:
    return Row(name, duration(seconds), f"{other}: {duration(other_s)}", seconds / other_s, limit)


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def megabytes(count: float) -> str:
    return f"{count / 1e6:.0f} MB"


def timed(action: Callable[..., object], *args: object, **kwargs: object) -> float:
    began = time.perf_counter()
    result = action(*args, **kwargs)
    seconds = time.perf_counter() - began
    del result  # Freeing it is not part of getting it.
    return seconds


def run(*benchmarks: Callable[[], Iterable[Row]]) -> None:
    by_name = {benchmark.__name__: benchmark for benchmark in benchmarks}
    parser = argparse.ArgumentParser()
    parser.add_argument("--only", action="append", choices=by_name)
    chosen, missed = parser.parse_args().only or by_name, False
    print(f"| | Measured | Against | Result | Target |\n{'|---' * 5}|")
    for name in chosen:
        for row in by_name[name]():
            print(row, flush=True)
            missed |= row.missed
    sys.exit("A target was missed." if missed else 0)
