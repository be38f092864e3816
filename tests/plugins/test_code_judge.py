"""The `code` judge: what it scores, also through the pool and the services."""

import json
import os
from pathlib import Path

import pytest
import yaml

from rolloutd.config import Config
from rolloutd.config.task import Judge
from rolloutd.core.group import write_group
from rolloutd.errors import SetupError
from rolloutd.plugins.judges.code.forms import BadTests
from rolloutd.plugins.judges.code.suite import read_suite
from rolloutd.plugins.pool import open_plugins
from rolloutd.v1 import rollout_pb2 as pb
from tests.plugins.code_rows import (
    ASSERTIONS,
    CASE,
    PAIRS,
    PRINTS_THE_SUM,
    RIGHT,
    group_of,
    needs_bubblewrap,
    score,
)
from tests.plugins.test_judges import named
from tests.project.test_docs import blocks
from tests.support.cluster import rollouts_of, task

pytestmark = needs_bubblewrap

STUB = '''import math

def double(x):
    return 2 * x

def halve(x):
    """Undoes double."""
'''
CHECK = {"test": "def check(f):\n    assert double(f(8)) == 8\n", "entry_point": "halve"}


@pytest.mark.sweep
@pytest.mark.parametrize(
    "row",
    [
        {"tests": ASSERTIONS},
        {"tests": "\n".join(ASSERTIONS)},
        {"tests": "a reference solution", "test_list": json.dumps(ASSERTIONS)},
        {"test_list": ["assert math.isclose(add(x, 2), 3)"], "test_setup_code": "x = 1"},
        {"test": "def check(candidate):\n    assert candidate(1, 2) == 3", "entry_point": "add"},
        {"test": "from solution import add\ndef test_it():\n    assert add(1, b=2) == 3"},
        {
            "test": "import unittest\nclass Sum(unittest.TestCase):\n"
            "    def test(self): self.assertEqual(add(1, 2), 3)\nunittest.main()"
        },
    ],
)
def test_each_form_of_assertions_tells_right_from_wrong(row):
    assert [score(code, **row).reward for code in (RIGHT, RIGHT.replace("+", "*"))] == [1, 0]


@pytest.mark.parametrize(
    "tests",
    [PAIRS, [["1 2", 3], ["0 0", 0]], json.dumps({"inputs": ["1 2", ["0 0"]], "outputs": [3, 0]})],
)
def test_each_form_of_pairs_gives_the_fraction_that_passed(tests):
    right, half = score(PRINTS_THE_SUM, tests), score("print(0)", tests)

    assert (right.reward, right.parts, right.notes) == (1, {"passed": 1}, {})
    assert (half.reward, half.parts) == (0, {"passed": 0.5})
    assert half.notes["error"].startswith("test 1: printed '0\\n', not '3")


@pytest.mark.parametrize(
    "code",
    [
        "import sys\nprint(sum(map(int, sys.stdin.buffer.read().split())), ' \\n')\nsys.exit()",
        "out = open(1, 'w')\nout.write(str(sum(map(int, open(0).read().split()))))",
        f"import threading, time\ndef main(): time.sleep(0.05); {PRINTS_THE_SUM}"
        "if __name__ == '__main__': threading.Thread(target=main).start()",
        "print(sum(map(int, open('/dev/stdin').read().split())), file=open('/dev/stdout', 'w'))",
        f"import atexit\natexit.register(lambda: {PRINTS_THE_SUM})",
    ],
)
def test_a_script_ends_as_it_would_under_the_interpreter(code):
    assert score(code, PAIRS).reward == 1


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("code", "reward"),
    [
        ("    return math.floor(x / 2)", 1),
        ("def halve(x):\n    return math.floor(x / 2)", 1),
        ("from __future__ import annotations\n" + STUB + "    return x / 2", 1),
        (STUB + "    pass", 0),
        ("def double(x): return 8\ndef halve(x): return 0", 0),
    ],
)
def test_a_prompt_that_is_code_gives_its_imports_and_keeps_its_helpers(code, reward):
    assert score(code, prompt=STUB, **CHECK).reward == reward


def test_a_list_of_tests_shares_its_variables_and_the_programs_objects():
    code = """
import collections, decimal, numpy
def same(x): return x
def count(text): return collections.Counter(text)
def total(xs): return numpy.sum(xs)
def squares(n): yield from (i * i for i in range(n))
def sort(xs): xs.sort()
def apply(f, x): return f(x)
def fail(): raise KeyError("k")
class Stack:
    def __init__(self): self.items = []
    def push(self, x): self.items.append(x)
    def __len__(self): return len(self.items)
if __name__ == "__main__":
    input()
"""
    tests = [
        "v = [(1,), {2: {3}}, b'4', 5j, 7**9999, float('inf'), None, 'é']; assert same(v) == v",
        "from fractions import Fraction as F; assert same(F(1, 3)) == F(1, 3)",
        "assert same(True) is True and same((1,)) != [1]",
        "assert count('aab') == {'a': 2, 'b': 1} and total([1, 2]) == 3",
        "assert list(squares(3)) == [0, 1, 4]",
        "xs = [2, 1]; sort(xs); assert xs == [1, 2]",
        "assert apply(lambda x: same(x) + 1, 1) == 2",
        "try: fail(); assert False\nexcept LookupError as error: assert 'k' in str(error)",
        "s = Stack(); s.push(1); s.top = s; assert len(s) == 1 and s.top is s",
        "assert isinstance(s, Stack) and s.items == [1]",
    ]

    assert score(code, tests).notes == {}


def test_the_example_in_the_docs_runs():
    (row, checked), (settings,) = (blocks("docs/code-judge.md", kind) for kind in ("json", "yaml"))

    options = Judge.model_validate(yaml.safe_load(settings)["judge"]).options

    assert score(RIGHT, options=options, **json.loads(row)).reward == 1
    assert score("print(0, input())", **json.loads(checked)).reward == 1


def test_a_function_may_have_the_name_of_a_built_in():
    tests = ["assert max([1, 2]) == 2"]

    assert [score(code, tests).reward for code in ("max = lambda x: x[-1]", "")] == [1, 0]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        (None, "are missing"),
        (7, "are not a list of assertions"),
        (["add(1, 2) == 3"], "assert nothing"),
        (["assert add(1"], "are not Python"),
        (["assert True"], "use nothing of the program's"),
        ("def test(mocker): assert add(1, 2)", "need the fixture mocker"),
        ("def test(): assert add(1, 2)\ndef test_b(mocker): pass", "need the fixture mocker"),
        ("assert add(open('a.txt').read(), 2) == 3", "need the file a.txt"),
        ("def test():\n    with open('a.txt') as a: assert add(a, 2)", "need the file a.txt"),
        ("a = open('a.txt')\ndef test(): assert add(a, 2)", "need the file a.txt"),
        ("import os\nassert os.sep", "do not show what the program must define"),
        ("def check(f):\n    assert f(1, 2) == 3", "check needs an entry_point"),
        ("def verify():\n    assert add(1, 2) == 3", "call none of them"),
        ({"inputs": ["1"], "outputs": []}, "have 1 inputs, but 0 outputs"),
        ([{"input": "1", "output": "1", "testtype": "functional"}], "give a fn_name"),
        ([["1", ""], ["2", "\n"]], "pass an empty program"),
        ("try: assert add(1, 2) == 3\nexcept Exception: pass", "pass an empty program"),
        ("class TestIt:\n  def __init__(s): pass\n  def test(s): assert add()", "hold nothing"),
        (["import absent; assert add(1, 2)"], "need the module absent"),
        ("def test():\n    with patch('absent.f'): assert add(1, 2)", "need the module absent"),
        ("absent = pytest.importorskip('absent')\nassert add(1, 2)", "need the module absent"),
    ],
)
def test_tests_that_cannot_judge_are_an_error_and_not_a_score(tests, cause):
    with pytest.raises(BadTests, match=cause):
        score(RIGHT, tests)


def test_a_program_that_imports_a_missing_package_scores_0():
    for tests in ASSERTIONS, CASE:
        assert "No module named 'absent'" in score("import absent\n" + RIGHT, tests).notes["error"]


@pytest.mark.slow
async def test_many_slow_tests_are_not_held_to_the_default_limit_of_other_judges():
    pairs = [["1 2", "3"]] * 60
    async with pool_of("code") as pool:
        result = await judged(pool, f"import time\ntime.sleep(0.6)\n{PRINTS_THE_SUM}", pairs)

    assert result.reward == 1


def pool_of(judge):
    return open_plugins(Config.model_validate({"model": "m", "tasks": [{"judge": judge}]}))


async def judged(pool, code, tests=ASSERTIONS):
    group = pb.Group.FromString(b"".join(write_group(group_of(code, tests))))
    return (await pool.judge("default", group))[0]


async def test_a_dataset_among_the_files_that_a_sandbox_shows_is_hidden():
    shown = Path(json.__file__).with_name("tool.py")  # It stands in for a dataset under /usr.
    code = f"print(len(open({str(shown)!r}).read()) > 0)"

    for dataset, printed in ({}, "True"), ({"dataset": str(shown)}, "False"):
        config = Config.model_validate({"model": "m", "tasks": [{"judge": "code", **dataset}]})
        async with open_plugins(config) as pool:
            assert (await judged(pool, code, [["", printed]])).notes == {}


@pytest.mark.parametrize(("limits", "reward"), [({}, 0), ({"on_timeout": -1}, -1)])
async def test_a_loop_inside_weighted_gets_a_reward_at_the_judges_time_limit(limits, reward):
    judge = named("weighted", parts={"tests": {"judge": "code"}}) | {"timeout_s": 0.5} | limits

    async with pool_of(judge) as pool:
        assert (await judged(pool, "while True: pass")).reward == reward


async def test_if_no_sandbox_can_start_only_sandbox_false_starts_the_judge(monkeypatch, tmp_path):
    (bwrap := tmp_path / "bwrap").write_text("#!/bin/sh\necho --disable-userns; exit 1")
    bwrap.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    with pytest.raises(SetupError, match=r"no sandbox can start.* namespaces.* sandbox: false"):
        async with pool_of("code"):
            pass
    async with pool_of(named("code", sandbox=False)) as pool:
        assert (await judged(pool, RIGHT)).reward == 1


def test_a_datasets_tests_reach_the_judge_through_the_services(cluster):
    rows = [{"prompt": "Add.", "test_list": ASSERTIONS}] * 2
    cluster.start(task(rows=rows, group_size=1, judge="code"))

    for rollout in rollouts_of(cluster.batch(1)):
        assert (rollout.reward, rollout.reward_parts) == (0, {"passed": 0})
        assert rollout.metadata["judge"] == {"error": "the answer has no block of Python"}


def test_the_locals_of_a_function_named_top_are_not_the_programs_to_define():
    tests = "def top(pile): return pile[-1]\ndef test(): assert add(top([1]), 2) == 3"

    assert read_suite(tests, {}, []).frame.names == ["add"]
