"""The `code` judge: a program's limits, and what it cannot do in its sandbox."""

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

from rolloutd.errors import Unavailable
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

pytestmark = needs_bubblewrap

FORGES_REPORTS = """import os
for fd in range(1, 64):
    try: os.write(fd, b'{"error": ""}\\n' * 2)
    except OSError: pass
os._exit(0)
"""
FORKS_100 = "import os, time\nfor _ in range(100):\n    os.fork() or time.sleep(30)\n"


@pytest.mark.sweep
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


def test_a_sleeper_runs_out_of_time():
    result = score("import time\ntime.sleep(600)", PAIRS, options={"test_timeout_s": 0.3})

    assert (result.timed_out, result.notes) == (True, {"error": "test 1: ran out of time"})


@pytest.mark.slow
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
