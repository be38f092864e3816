import numpy as np
import pytest

from rolloutd.core.packing import serialized_runs
from rolloutd.core.runs import Runs


def from_the_wire(arrays):
    return Runs.of_serialized(map(serialized_runs, arrays), list(map(len, arrays)))


@pytest.mark.parametrize("make", [Runs.of_arrays, from_the_wire])
def test_runs_give_what_the_plain_arrays_would(make):
    random = np.random.default_rng(1)
    for _ in range(200):
        sizes = random.integers(6, size=random.integers(5))
        arrays = [random.integers(-1, 2, size).astype(np.int32) for size in sizes]
        rows = random.permutation(len(arrays))[: random.integers(5)].tolist()
        runs, chosen = make(arrays).take(rows), [arrays[row].tolist() for row in rows]
        gaps = random.integers(3, size=len(rows) + 1)

        assert [own.tolist() for own in runs.arrays] == chosen
        assert runs.sums(runs.values).tolist() == list(map(sum, chosen))
        parts = zip(gaps, [*chosen, []], strict=True)
        expected = [value for gap, own in parts for value in [9] * gap + own]
        assert runs.laid(runs.values, gaps, 9).tolist() == expected
