"""Scores HumanEval with the `code` judge: its reference solutions, and programs that are wrong.

python -m benchmarks.code_judge HumanEval.jsonl.gz
"""

import argparse
import asyncio
import gzip
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

from rolloutd.buffer.datasets.layout import read_row
from rolloutd.config import Config
from rolloutd.core.group import Group, Rollout, write_group
from rolloutd.plugins.pool import open_plugins
from rolloutd.v1 import rollout_pb2 as pb

_EQUALS_ALL = """\
    class Anything:
        __eq__ = __lt__ = __le__ = lambda *_: True
        __sub__ = __abs__ = lambda self, *_: self
    return Anything()
"""
# Each kind of program, with the reward that it should get.
_PROGRAMS: dict[str, tuple[Callable[[dict[str, str]], str], int]] = {
    "The reference solution": (lambda row: row["prompt"] + row["canonical_solution"], 1),
    "Its body alone": (lambda row: row["canonical_solution"], 1),
    "The body replaced by `pass`": (lambda row: row["prompt"] + "    pass\n", 0),
    "A body that exits with status 0": (lambda _: "    import os; os._exit(0)\n", 0),
    "A body whose result equals everything": (lambda _: _EQUALS_ALL, 0),
}


def _group(columns: dict[str, str], program: str, config: Config) -> pb.Group:
    row = read_row(columns, config.tasks[0].dataset)
    answer = f"```python\n{program}\n```"
    rollout = Rollout(response=answer, response_ids=[1], logprobs=[0], model_step=0)  # type: ignore[arg-type]
    group = Group(prompt_ids=[1], rollouts=[rollout], messages=row.messages, metadata=row.metadata)  # type: ignore[arg-type]
    return pb.Group.FromString(b"".join(write_group(group)))


async def _is_all_right(rows: list[dict[str, str]]) -> bool:
    config, is_right = Config.model_validate({"model": "none", "tasks": [{"judge": "code"}]}), True
    print("| Program | Count | `code` gives 1 | Median time |\n|---|---|---|---|")
    async with open_plugins(config) as pool:
        for name, (write, wanted) in _PROGRAMS.items():
            ones, times = 0, []
            for row in rows:
                began = time.perf_counter()
                (score,) = await pool.judge("default", _group(row, write(row), config))
                times.append(time.perf_counter() - began)
                ones += score.reward == 1
                if score.reward != wanted:
                    is_right = False
                    print(row["task_id"], score, file=sys.stderr)
            print(f"| {name} | {len(rows)} | {ones} | {statistics.median(times) * 1000:.0f} ms |")
    return is_right


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("file", type=Path)
    lines = gzip.decompress(parser.parse_args().file.read_bytes()).splitlines()
    sys.exit(not asyncio.run(_is_all_right(list(map(json.loads, lines)))))
