"""Compares the `code` judge with plain Python, and times it.

    python -m benchmarks.code_judge agreement DATA   # The sets below, anywhere under DATA.
    python -m benchmarks.code_judge load DATA        # The same rewards on overloaded cores?
    python -m benchmarks.code_judge speed

"Plain Python" joins a program and its tests in one file, and runs that in a sandbox with none of
the judge's code. Each command exits with 1 if its target is missed.
"""

import argparse
import ast
import asyncio
import gzip
import json
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rolloutd.buffer.datasets.layout import read_row
from rolloutd.config.task import Dataset, Judge
from rolloutd.plugins.judges.code import open_grader
from rolloutd.plugins.judges.code.forms import BadTests
from rolloutd.plugins.judges.code.grader import Grader
from rolloutd.plugins.judges.code.suite import read_suite
from rolloutd.sandbox.base import Command, Spec
from rolloutd.sandbox.bubblewrap import Bubblewrap

Columns = dict[str, Any]
_LIMIT_S = 10
_PYTHON = ("solution.py",)
_UNITTEST = ("-m", "unittest", "solution")
_PYTEST = ("-m", "pytest", "-q", "--disable-plugin-autoload", "solution.py")


@dataclass(frozen=True)
class DataSet:
    file: str
    solution: Callable[[Columns], str]
    joined: Callable[[Columns, str], str]  # A row and a program, as one file.
    arguments: tuple[str, ...] = _PYTHON


def _checked(row: Columns, program: str) -> str:
    return f"{program}\n{row['test']}\ncheck({row['entry_point']})"


_SETS = {
    "HumanEval": DataSet(
        "HumanEval.jsonl.gz", lambda row: row["prompt"] + row["canonical_solution"], _checked
    ),
    "MBPP": DataSet(
        "mbpp.jsonl",
        lambda row: row["code"],
        lambda row, program: "\n".join([program, row["test_setup_code"], *row["test_list"]]),
    ),
    "LeetCodeDataset": DataSet(
        "leetcode.jsonl",
        lambda row: row["completion"],
        lambda row, program: _checked(row, f"{row['prompt']}\n{program}"),
    ),
    "KodCode": DataSet(
        "kodcode.jsonl",
        lambda row: row["response"],
        lambda row, program: f"{program}\n{row['test_code']}",
        _PYTEST,
    ),
    "ClassEval": DataSet(
        "classeval.jsonl",
        lambda row: row["solution_code"],
        lambda row, program: f"{program}\n{row['test']}",
        _UNITTEST,
    ),
}
_SWAPS: dict[type, type] = {
    **{ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Eq: ast.NotEq},
    **{ast.NotEq: ast.Eq, ast.Lt: ast.GtE, ast.Gt: ast.LtE, ast.In: ast.NotIn},
}


def _emptied(program: str) -> str:
    tree = ast.parse(program)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.body = [ast.Pass()]
    return ast.unparse(tree)


def _broken(program: str, given: str) -> str:
    """With one operator swapped, or else with its last `return` giving 0.

    It spares the prompt's helpers, which are `given`, since the judge uses the prompt's own.
    """
    tree, first_line = ast.parse(program), given.count("\n") + 1
    nodes = [node for node in ast.walk(tree) if getattr(node, "lineno", 0) >= first_line]
    for node in nodes:
        if isinstance(node, ast.BinOp | ast.AugAssign) and type(node.op) in _SWAPS:
            node.op = _SWAPS[type(node.op)]()
            return ast.unparse(tree)
        if isinstance(node, ast.Compare) and type(node.ops[0]) in _SWAPS:
            node.ops[0] = _SWAPS[type(node.ops[0])]()
            return ast.unparse(tree)
    for node in [node for node in nodes if isinstance(node, ast.Return)][-1:]:
        node.value = ast.Constant(0)
    return ast.unparse(tree)


def _programs(data: DataSet, row: Columns) -> dict[str, str]:
    right, prompt = data.solution(row), row.get("prompt", "")
    given = prompt if right.startswith(prompt) else ""
    return {"reference": right, "emptied": _emptied(right), "broken": _broken(right, given)}


def _rows(folder: Path, data: DataSet) -> list[Columns]:
    paths = list(folder.rglob(data.file))
    stored = paths[0].read_bytes() if paths else b""
    text = gzip.decompress(stored) if data.file.endswith(".gz") else stored
    return list(map(json.loads, text.splitlines()))


async def _judged(grader: Grader, columns: Columns, program: str) -> tuple[float | None, str]:
    """The reward is None if the judge refuses the row."""
    row = read_row(columns, Dataset())
    try:
        suite = read_suite(row.label, row.metadata, row.messages)
        score = await grader.score_answer(f"````python\n{program}\n````", suite)
    except BadTests as error:
        return None, str(error)
    return score.reward, score.notes.get("error", "")


async def _plain_python_passes(provider: Bubblewrap, data: DataSet, text: str) -> bool:
    sandbox = await provider.start(Spec(env={"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}))
    try:
        await sandbox.write("solution.py", text.encode())
        command = Command(words=[sys.executable, *data.arguments], timeout_s=_LIMIT_S)
        return (await sandbox.run(command)).exit_code == 0
    finally:
        await sandbox.stop()


async def agreement(grader: Grader, folder: Path, names: list[str], most: int | None) -> bool:
    await (provider := Bubblewrap()).open()
    print(
        "| Set | Rows | Under pytest | Refused | Plain Python passes | The judge agrees | ", end=""
    )
    print(
        "Emptied or broken, and failed by plain Python | Of those, rewarded |\n" + "|---" * 8 + "|"
    )
    is_met = True
    for name in names:
        data, counts = _SETS[name], Counter[str]()
        for number, columns in enumerate(rows := _rows(folder, data)[:most]):
            for kind, program in _programs(data, columns).items():
                passes = await _plain_python_passes(provider, data, data.joined(columns, program))
                reward, cause = await _judged(grader, columns, program)
                if kind == "reference":
                    counts.update(passes=passes, agrees=bool(reward) == passes)
                    counts.update(refused=reward is None, code=_is_code(columns))
                elif not passes:
                    counts.update(wrong=1, rewarded=bool(reward))
                if bool(reward) != passes or (reward is None and kind == "reference"):
                    print(name, number, kind, passes, reward, cause, file=sys.stderr)
        keys = "code", "refused", "passes", "agrees", "wrong", "rewarded"
        print("|", " | ".join(map(str, [name, len(rows), *(counts[key] for key in keys)])), "|")
        is_met &= bool(rows) and counts["agrees"] >= 0.99 * len(rows) and not counts["rewarded"]
    return is_met


def _is_code(columns: Columns) -> bool:
    row = read_row(columns, Dataset())
    try:
        return read_suite(row.label, row.metadata, row.messages).kind == "script"
    except BadTests:
        return False


async def load(grader: Grader, folder: Path, names: list[str], most: int | None) -> bool:
    """Besides the sets' solutions, it scores programs that use 60% and 150% of a limit of 1 s."""
    cases = [
        (columns, _SETS[name].solution(columns))
        for name in names
        for columns in _rows(folder, _SETS[name])[: most or 5]
    ]
    for seconds in 0.6, 1.5:
        for work in "while time.process_time() < end: pass", f"time.sleep({seconds})":
            start = f"import time\nend = time.process_time() + {seconds}\n{work}\n"
            cases.append(({"prompt": "Echo.", "tests": [["1", "1"]]}, start + "print(input())"))
    found, busy = [], []
    try:
        for loops in 0, 4 * (os.cpu_count() or 1):
            spin = [sys.executable, "-c", "while True: pass"]
            busy = [subprocess.Popen(spin, start_new_session=True) for _ in range(loops)]  # noqa: ASYNC220
            began = time.perf_counter()
            found.append([(await _judged(grader, *case))[0] for case in cases])
            print(f"{loops} busy loops: {time.perf_counter() - began:.0f} s, rewards {found[-1]}")
    finally:
        for process in busy:
            process.kill()
            process.wait()
    return found[0] == found[1]


async def speed(grader: Grader) -> bool:
    columns = {"prompt": "Add.", "tests": [[f"{n} 1", str(n + 1)] for n in range(100)]}
    judge_s, python_s = [], []
    for _ in range(5):
        began = time.perf_counter()
        reward, cause = await _judged(grader, columns, "print(sum(map(int, input().split())))")
        assert reward == 1, cause
        judge_s.append((middle := time.perf_counter()) - began)
        for _ in range(100):
            subprocess.run([sys.executable, "-c", "pass"], check=True)  # noqa: ASYNC221
        python_s.append(time.perf_counter() - middle)
    judge, python = statistics.median(judge_s), statistics.median(python_s)
    print(f"100 pairs: {judge:.2f} s. 100 starts of Python: {python:.2f} s. {judge / python:.2f}x")
    return judge <= python


def main() -> bool:
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["agreement", "load", "speed"])
    parser.add_argument("folder", type=Path, nargs="?", default=Path())
    parser.add_argument("--sets", nargs="+", choices=list(_SETS), default=list(_SETS))
    parser.add_argument("--rows", type=int, help="Only so many of each set.")
    given = parser.parse_args()
    warnings.simplefilter("ignore")  # The compiler's, about the solutions' style.
    limit_s = 1 if given.command == "load" else _LIMIT_S
    grader = open_grader(Judge(name="code", options={"test_timeout_s": limit_s}))
    if given.command == "speed":
        return asyncio.run(speed(grader))
    measure = agreement if given.command == "agreement" else load
    return asyncio.run(measure(grader, given.folder, given.sets, given.rows))


if __name__ == "__main__":
    sys.exit(not main())
