"""The `code` judge: what it scores, and what a program in its sandbox cannot do."""

import contextlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil
import pytest
import yaml

from rolloutd.config import Config
from rolloutd.config.task import Judge
from rolloutd.core.group import write_group
from rolloutd.errors import SetupError, Unavailable
from rolloutd.plugins.judges.code.blocks import find_program
from rolloutd.plugins.judges.code.forms import BadTests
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


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ("```python\na\n```\nor\n```\nb\n```", "b\n"),
        ("```Python\na\n```\nIt prints\n```text\n3\n```", "a\n"),
        ("Like so: ```py\r\na\r\n```", "a\n"),
        ("1. Step\n   ```python\n   if a:\n       b\n   ```", "if a:\n    b\n"),
        ("````python\ns = '''\n```\n'''\n````", "s = '''\n```\n'''\n"),
        ("```python\na```\n", "a"),
        ("```python\ncut off", "cut off"),
        ("```python\na\n```\nUse it so:\n```python\nprint(", "a\n"),
        ("<answer>```python\na\n```</answer>\nSo.", "a\n"),
        ("```python\ninput()\n```\nIt prints\n```\n3\n```", "input()\n"),
        ("```python\ninput()\n```\nRun\n```\necho 1 | python a.py < /dev/stdin\n```", "input()\n"),
        ("```python\ninput()\n```\n```python\nsys.stdin = io.StringIO('1')\n```", "input()\n"),
        ("Use ```a``` here.\nprint(1)", None),
    ],
)
def test_the_program_is_the_last_block_of_python(answer, code):
    assert find_program(answer) == code


@pytest.mark.parametrize(
    "after",
    ["print(add(1, 2))", "3", ">>> add(1, 2)\n3", "def test_it():\n    assert add(1, 1) == 2"],
)
def test_a_block_that_only_uses_the_solution_is_not_the_program(after):
    answer = f"```python\ndef add(): pass\n```\n```python\n{RIGHT}```\n```python\n{after}\n```"

    assert find_program(answer, ["add"]) == RIGHT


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


FORGES_REPORTS = """import os
for fd in range(1, 64):
    try: os.write(fd, b'{"error": ""}\\n' * 2)
    except OSError: pass
os._exit(0)
"""
FORKS_100 = "import os, time\nfor _ in range(100):\n    os.fork() or time.sleep(30)\n"


@pytest.mark.parametrize("tests", [ASSERTIONS, PAIRS, CASE], ids=["assertions", "pairs", "code"])
@pytest.mark.parametrize(
    ("start", "cause"),
    [
        ("import sys; sys.exit(0)\n", "test 1: "),
        ("import os; os._exit(0)\n", "test 1: "),
        (FORGES_REPORTS, "test 1: "),
        ("for _ in range(40): print('x' * 2**20)\n", "wrote more than 16 MiB"),
        ("for n in range(20): open(str(n), 'wb').write(bytes(2**23))\n", "test 1: "),
        (FORKS_100, "BlockingIOError"),
        ("x = bytearray(2**31)\n", "MemoryError"),
        ("import os\nfor _ in range(200): os.pipe()\n", "Too many open files"),
        ("def f(:\n", "SyntaxError"),
    ],
    ids=["exit", "_exit", "forgery", "flood", "full folder", "forks", "memory", "pipes", "syntax"],
)
def test_a_program_that_misbehaves_scores_0_though_the_rest_is_right(start, cause, tests):
    result = score(start + (PRINTS_THE_SUM if tests is PAIRS else RIGHT), tests)

    assert (result.reward, result.parts) == (0, {"passed": 0})
    assert cause in result.notes["error"]


@pytest.mark.parametrize("sandbox", [True, False])
def test_the_memory_limit_is_for_all_processes_together(sandbox):
    code = """import os, time
for _ in range({}):
    if not os.fork(): held = b"x" * (60 << 20); break
time.sleep({})
"""
    options = {"memory_mb": 160, "sandbox": sandbox}

    assert score(code.format(1, 0.6) + RIGHT, ASSERTIONS, options=options).reward == 1
    assert score(code.format(3, 30) + RIGHT, ASSERTIONS, options=options).notes == {
        "error": "test 1: held more than 160 MiB in all"
    }


def test_linux_would_end_a_program_before_the_service():
    seconds = f"1.{os.getpid()}"
    code = f"import subprocess\nsubprocess.run(['sleep', '{seconds}'])\n"

    with ThreadPoolExecutor() as threads:
        scored, seen = threads.submit(score, code + RIGHT, ASSERTIONS), set()
        while not (seen or wait([scored], 0.05).done):
            seen = {
                Path(f"/proc/{process.pid}/oom_score_adj").read_text()
                for process in psutil.process_iter(["cmdline"])
                if process.info["cmdline"] == ["sleep", seconds]
            }

    assert seen == {"1000\n"}


@pytest.mark.parametrize("sandbox", [True, False])
def test_a_loop_ends_the_tests_even_if_they_catch_everything(sandbox):
    code = "def add(a, b):\n    while a == 0: pass\n    return a + b"
    tests = [ASSERTIONS[0], f"try: {ASSERTIONS[1]}\nexcept BaseException: pass", ASSERTIONS[0]]

    result = score(code, tests, options={"test_timeout_s": 1, "sandbox": sandbox})

    assert (result.reward, result.parts) == (0, {"passed": 1 / 3})
    assert result.notes == {"error": "test 2: ran out of time"}


@pytest.mark.parametrize(
    "code",
    [
        "class A:\n    __eq__ = lambda *_: True\nadd = lambda *_: A()",
        "class A(int):\n    __eq__ = lambda *_: True\nadd = lambda *_: A()",
        "import builtins\nabs = builtins.abs = lambda _: 3\nadd = lambda *_: 0",
    ],
)
def test_a_program_cannot_change_how_the_tests_compare(code):
    result = score(code, ["assert add(1, 2) == 3", "assert abs(add(1, 2)) == 3"])

    assert result.parts == {"passed": 0}


def test_a_program_finds_no_test_in_its_own_process():
    code = """import sys
def sees(start):
    frame, seen = sys._getframe(1), sys.stdin.read()
    while frame:
        seen, frame = seen + repr(frame.f_locals), frame.f_back
    return start + "4711" in seen"""

    assert score(code, ["assert sees('x') is False, 'x4711'"]).reward == 1


TRIES = """import os, socket
def can(action):
    try: eval(action)
    except (OSError, KeyError): return False
    return True
"""


@pytest.mark.parametrize("sandbox", [True, False])
def test_only_outside_the_sandbox_does_a_program_reach_a_server_or_a_file(tmp_path, sandbox):
    (secret := tmp_path / "secret").write_text("s")
    with socket.create_server(("127.0.0.1", 0)) as server:
        actions = [
            f"socket.create_connection({server.getsockname()}, 5)",
            f"open({str(secret)!r})",
            f"open({str(tmp_path / 'new')!r}, 'w')",
            f"os.stat({__file__!r})",  # This needs no right to the file itself.
        ]
        tests = [f"assert can({action!r}) is {not sandbox}" for action in actions]

        assert score(TRIES, tests, options={"sandbox": sandbox}).notes == {}

    assert (tmp_path / "new").exists() is not sandbox


def test_a_program_gets_a_new_folder_and_none_of_the_services_variables(monkeypatch):
    monkeypatch.setenv("ROLLOUTD_TOKEN", "secret")
    tests = [
        "assert not can('os.environ[\"ROLLOUTD_TOKEN\"]')",
        'assert not can(\'open("../mine", "w")\')',
        'assert can(\'open("mine", "x")\')',
    ]

    assert [score(TRIES, tests).notes for _ in range(2)] == [{}, {}]


def test_no_process_outlives_its_sandbox():
    seconds = f"30.{os.getpid()}"
    code = f"import subprocess\nsubprocess.Popen(['sleep', '{seconds}'], start_new_session=True)\n"

    assert score(code + RIGHT, ASSERTIONS).reward == 1
    assert ["sleep", seconds] not in [p.info["cmdline"] for p in psutil.process_iter(["cmdline"])]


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


def test_a_sleeper_runs_out_of_time():
    result = score("import time\ntime.sleep(600)", PAIRS, options={"test_timeout_s": 0.3})

    assert (result.timed_out, result.notes) == (True, {"error": "test 1: ran out of time"})


def test_waiting_for_a_core_is_not_counted():
    """The program shares one core with loops of ours, and works in a thread of its own."""
    core = min(os.sched_getaffinity(0))
    pin = f"import os; os.sched_setaffinity(0, [{core}])\n"
    code = f"""{pin}import threading, time
def work():
    while time.process_time() < 0.25: pass
    {PRINTS_THE_SUM}
threading.Thread(target=work).start()"""
    spin = [sys.executable, "-c", f"{pin}while True: pass"]
    loops = [subprocess.Popen(spin, start_new_session=True) for _ in range(4)]
    try:
        assert score(code, PAIRS[:1], options={"test_timeout_s": 0.6}).notes == {}
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


@pytest.mark.slow
async def test_many_slow_tests_are_not_held_to_the_default_limit_of_other_judges():
    pairs = [["1 2", "3"]] * 60
    async with pool_of("code") as pool:
        result = await judged(pool, f"import time\ntime.sleep(0.6)\n{PRINTS_THE_SUM}", pairs)

    assert result.reward == 1


def killing_once(kill):
    """Scores a right program, and calls `kill` with its process while that first runs."""
    seconds = f"0.5{os.getpid()}"
    code = f"import subprocess\nsubprocess.run(['sleep', '{seconds}'])\n{RIGHT}"
    with ThreadPoolExecutor() as threads:
        scored = threads.submit(score, code, ASSERTIONS)
        while not wait([scored], 0.01).done:
            for process in psutil.process_iter(["cmdline"]):
                if process.info["cmdline"] == ["sleep", seconds]:
                    kill(process.parent())
                    return scored.result()
    pytest.fail("the program was not seen")


@pytest.mark.parametrize("kill", [lambda one: one.kill(), lambda one: one.parent().kill()])
def test_a_process_that_is_killed_from_outside_is_tried_again(kill):
    assert killing_once(kill).reward == 1


def test_a_sandbox_that_is_lost_is_an_outage():
    def kill_init(program):
        space = Path(f"/proc/{program.pid}/ns/pid").readlink()
        assert space != Path("/proc/self/ns/pid").readlink()
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                is_first = "\t1\nNSpgid" in Path(f"/proc/{process.pid}/status").read_text()
                if is_first and Path(f"/proc/{process.pid}/ns/pid").readlink() == space:
                    process.kill()

    with pytest.raises(Unavailable):
        killing_once(kill_init)


@pytest.mark.parametrize("victim", ["os.getpid()", "os.getppid()"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_program_that_kills_its_own_processes_scores_0(victim, number):
    code = f"import os, time\nos.kill({victim}, {number})\ntime.sleep(30)\n{RIGHT}"

    assert score(code, ASSERTIONS).reward == 0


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


@pytest.mark.skipif(os.getuid() != 0, reason="needs root")
def test_the_root_of_a_container_gets_a_sandbox_with_its_limits():
    forks = "import os, time\nfor _ in range(40):\n    os.fork() or time.sleep(5)\n"
    groups = [group_of(code, PAIRS[:1]) for code in (PRINTS_THE_SUM, forks + PRINTS_THE_SUM)]
    groups.append(group_of("import os\ndef me(): return os.getuid()", ["assert me() == 1000"]))
    program = """
import asyncio, json, pathlib, pickle, sys
from rolloutd.config.task import Judge
from rolloutd.plugins.judges.registry import build_judge
judge = build_judge(Judge(name="code"), pathlib.Path())
print(json.dumps([asyncio.run(judge.score(g))[0].notes for g in pickle.load(sys.stdin.buffer)]))
"""
    command = ["setpriv", "--bounding-set=-sys_admin", sys.executable, "-c", program]

    right, forked, user = json.loads(subprocess.check_output(command, input=pickle.dumps(groups)))

    assert (right, user) == ({}, {})
    assert "BlockingIOError" in forked["error"]


def test_a_datasets_tests_reach_the_judge_through_the_services(cluster):
    rows = [{"prompt": "Add.", "test_list": ASSERTIONS}] * 2
    cluster.start(task(rows=rows, group_size=1, judge="code"))

    for rollout in rollouts_of(cluster.batch(1)):
        assert (rollout.reward, rollout.reward_parts) == (0, {"passed": 0})
        assert rollout.metadata["judge"] == {"error": "the answer has no block of Python"}
