"""A phrase in a million rollouts, through a live buffer, against a bare DuckDB query.

python -m benchmarks.search            # ROLLOUTS=100000 tries it small.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import duckdb
import numpy as np
import pyarrow as pa

import rolloutd
from benchmarks.report import Row, compared, run, timed
from benchmarks.rig import VOCAB_SIZE, Layout, open_rig
from rolloutd.core.group import write_group
from rolloutd.history import parquet, rows
from rolloutd.history.layout import ROLLOUTS, Branch
from rolloutd.history.store import Store
from rolloutd.history.writer import write
from rolloutd.v1 import rollout_pb2 as pb

_ROLLOUTS = int(os.getenv("ROLLOUTS", "1000000"))
_A_FILE, _A_GROUP, _TOKENS = 5_000, 8, 200  # About 8 MB a file, as a run writes them.
_BRANCH, _PHRASE, _REPEATS = "measured", "skip the tests", 5
_BARE = "SELECT train_step, count(*) FROM read_parquet(?) WHERE contains(response, ?) GROUP BY 1"


def search() -> Iterator[Row]:
    with tempfile.TemporaryDirectory(prefix="rolloutd-") as folder:
        _write_history(location := Path(folder, "default"))
        files, bare = sorted(map(str, location.rglob("*.parquet"))), duckdb.connect()
        with (
            mock.patch.dict(os.environ, ROLLOUTD_HISTORY__DIR=folder),
            open_rig(Layout({}, history={})) as rig,
        ):
            ours = partial(rig.buffer.search, _PHRASE, branch=_BRANCH)

            def theirs() -> dict[int, int]:
                return dict(bare.execute(_BARE, [files, _PHRASE]).fetchall())

            if not len(by_step := ours().by_step) > 0 or by_step != theirs():
                raise AssertionError("the search and the bare query disagree")
            seconds, bare_s = np.median([(timed(ours), timed(theirs)) for _ in range(_REPEATS)], 0)
            yield compared(f"A phrase in {_ROLLOUTS:,} rollouts", seconds, "DuckDB", bare_s, 1.5)
            idle_s = _status_s(rig.buffer, partial(time.sleep, seconds))
            yield compared(
                "A status call meanwhile", _status_s(rig.buffer, ours), "idle", idle_s, 1.5
            )


def _status_s(buffer: rolloutd.Client, work: Callable[[], object]) -> float:
    """The median, while `work` is repeated."""
    times = []
    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(lambda: [work() for _ in range(_REPEATS)])
        while not working.done():
            times.append(timed(buffer.status))
            time.sleep(0.01)
        working.result()
    return statistics.median(times)


def _write_history(location: Path) -> None:
    """Each file is one step. One rollout in each has the phrase, so a page needs 20 files."""
    draw, store = np.random.default_rng(1), Store(location)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = ["".join(draw.choice(letters, draw.integers(2, 8))) for _ in range(VOCAB_SIZE)]

    def rollout(has_phrase: bool) -> rolloutd.Rollout:
        ids = (VOCAB_SIZE ** draw.random(_TOKENS)).astype(np.int32) - 1
        text = " ".join([*(words[one] for one in ids), *[_PHRASE] * has_phrase])
        logprobs = -draw.exponential(size=_TOKENS).astype(np.float32)
        return rolloutd.Rollout(
            response=text, response_ids=ids, logprobs=logprobs, reward=1, model_step=0
        )

    stamped = []
    for start in range(0, _A_FILE, _A_GROUP):
        rollouts = [rollout(start + place == _A_FILE // 2) for place in range(_A_GROUP)]
        group = rolloutd.Group(
            group_id=start + 1, prompt_ids=np.arange(50, dtype=np.int32), rollouts=rollouts
        )
        message = pb.Group.FromString(b"".join(write_group(group)))
        stamped.append((rows.Stamp(str(start), _BRANCH, 0), message))
    table = rows.to_table(stamped)
    (location / ROLLOUTS).mkdir(parents=True)
    for step in range(1, _ROLLOUTS // _A_FILE + 1):
        place, steps = table.column_names.index("train_step"), pa.array([step] * len(table))
        own = table.set_column(place, "train_step", steps)
        Path(store.path(ROLLOUTS, step)).write_bytes(parquet.encode(own, parquet.Footer()))
    write(location, notes=[Branch(branch=_BRANCH, lineage=((_BRANCH, 1),))])


if __name__ == "__main__":
    run(search)
