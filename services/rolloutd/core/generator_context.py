"""The one argument that a dataset's generator takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any


@dataclass(frozen=True, kw_only=True)
class GeneratorContext:
    """Which row a generator is to make. The same context must always give the same row.

    Attributes:
        row: Its number, from 0.
        seed: The task's `dataset.seed`.
        options: The generator's `options` from the config.
    """

    row: int
    seed: int
    options: Mapping[str, Any]

    @cached_property
    def random(self) -> Random:
        """Seeded by `seed` and `row` together, so that no two pairs draw the same numbers."""
        return Random(f"{self.seed}:{self.row}")
