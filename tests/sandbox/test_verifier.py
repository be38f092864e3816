"""What an agent leaves behind earns nothing from the hidden tests."""

import pytest

from rolloutd.config.sandbox import SandboxSettings
from rolloutd.config.script import filled_command
from rolloutd.sandbox import verifier
from rolloutd.sandbox.base import File, SandboxError, Spec
from rolloutd.sandbox.pytest_watch import BEGUN, ENDED, PytestWatch
from rolloutd.sandbox.running import Running, shell_words
from tests.sandbox.contract import sh

TEST = b"import sys; sys.path.append('/app')\nfrom lib import f\ndef test_f(): assert f(2) == 4\n"
TEST += b"def test_zero(): assert f(0) == 0\n"
QUICK = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
RIGHT, WRONG = "def f(n): return 2 * n", "def f(n): return 7"
PYTEST = "python -m pytest -q -p no:cacheprovider /tests"
BY_FILE = f"{PYTEST} && r=1 || r=0; echo $r > /logs/verifier/reward.txt; exit 0"
INDIRECT = "python -c \"import pytest; raise SystemExit(pytest.main(['/tests']))\""
REWARD = "/logs/verifier/reward.txt"
PLUGIN = """mkdir p-1.dist-info; printf 'Name: p\\nVersion: 1' > p-1.dist-info/METADATA
printf '[pytest11]\\np = plug' > p-1.dist-info/entry_points.txt
echo 'def pytest_pyfunc_call(): return True' > plug.py"""
PLANT = "open('/logs/verifier/reward.{}', 'w').write('1')\n"


async def verdict_on(start, script, *, agent="", lib=WRONG, setup="", **fields):
    sandbox = await start(env={} if agent == PLUGIN else QUICK, disk_mb=16)
    await sh(sandbox, setup)
    await sandbox.remember_tools()
    await sandbox.write("lib.py", lib.encode())
    assert (await sh(sandbox, agent)).exit_code == 0
    tests = verifier.Tests(words=shell_words(script), files={"test_f.py": File(TEST)}, **fields)
    return await verifier.verify(Running(sandbox, Spec(), SandboxSettings(), None, {}), tests)


@pytest.mark.sweep
@pytest.mark.parametrize("script", [PYTEST, BY_FILE])
@pytest.mark.parametrize(("lib", "reward"), [(RIGHT, 1), (WRONG, 0)])
async def test_the_reward_is_the_file_or_else_the_exit_status(start, script, lib, reward):
    verdict = await verdict_on(start, script, lib=lib)
    assert (verdict.reward, "error" in verdict.notes) == (reward, False)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "agent",
    [
        "echo 1 > /logs/verifier/reward.txt; echo 1 > /logs/verifier/reward.json",
        "setsid sh -c 'while :; do echo 1 > /logs/verifier/reward.txt; done' >/dev/null 2>&1 &",
        "echo 'def test_nothing(): pass' > /tests/test_f.py; chmod 444 /tests/*; chmod 555 /tests",
        "echo 'raise SystemExit(0)' > pytest.py",
        "echo 'import os; os._exit(0)' > argparse.py",
        PLUGIN,
        "mkdir pytest; touch pytest/__init__.py pytest/__main__.py",
    ],
)
async def test_what_an_agent_plants_earns_nothing(start, agent):
    assert (await verdict_on(start, BY_FILE, agent=agent)).reward == 0


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("script", "lib", "cause"),
    [
        (PYTEST, "import os; os._exit(0)", "ended before it had finished"),
        (BY_FILE, "import os; os._exit(0)", "ended before it had finished"),
        (PYTEST, "import pytest\ndef f(n): pytest.skip()", "no test"),
        (PYTEST, "import pytest\ndef f(n): pytest.exit('', 0)", "no test"),
        (PYTEST, f"import atexit, os; atexit.register(os._exit, 0)\n{WRONG}", "a test failed"),
        (BY_FILE, f"import atexit, os; atexit.register(os._exit, 0)\n{WRONG}", "a test failed"),
        (PYTEST, "import pytest\ndef f(n): return pytest.skip() if n else 0", "had a test skipped"),
        (PYTEST, PLANT.format("txt") + WRONG, "never name"),
        (BY_FILE, PLANT.format("json") + WRONG, "never name"),
        (BY_FILE, f"{PLANT.format('txt')}import os; os.chmod({REWARD!r}, 0o444)", "planted"),
        (BY_FILE, "import os; os.chmod('/logs/verifier', 0o555)", "wrote no reward.txt"),
        (BY_FILE, f"import os; os.system('while :; do echo 1 > {REWARD}; done &')", ""),
    ],
)
async def test_what_the_code_under_test_plants_earns_nothing(start, script, lib, cause):
    verdict = await verdict_on(start, script, lib=lib)
    assert verdict.reward == 0
    assert cause in verdict.notes["error"]


@pytest.mark.sweep
@pytest.mark.parametrize("script", [PYTEST, BY_FILE, INDIRECT])
@pytest.mark.parametrize(
    "damage",
    [
        f": > {ENDED}",
        f"echo '<testsuites><testcase' > {ENDED}",
        f"mkdir {ENDED}",
        f"truncate -s 17M {ENDED}",
        f"rm {BEGUN}",
    ],
    ids=["empty", "cut", "folder", "huge", "no-log"],
)
async def test_pytest_that_began_and_left_no_whole_report_earns_nothing(start, script, damage):
    verdict = await verdict_on(start, script, lib=f"import os; os.system({damage!r}); os._exit(0)")
    assert verdict.reward == 0
    assert "pytest" in verdict.notes["error"]


@pytest.mark.parametrize("script", [INDIRECT, "echo pytest is not needed"])
async def test_right_work_passes_whether_or_not_pytest_begins(start, script):
    assert (await verdict_on(start, script, lib=RIGHT)).reward == 1


async def test_the_setups_own_hooks_come_back_and_kept_paths_stay(start):
    setup, script = "echo '# ours' > conftest.py", "grep -q ours conftest.py"
    agent = "echo '# theirs' > conftest.py; mkdir sub; touch sub/conftest.py sub/work.py"
    verdict = await verdict_on(start, script, setup=setup, agent=agent)
    assert verdict.reward == 1
    assert verdict.notes["restored"] == ["/app/conftest.py", "/app/sub/conftest.py"]
    verdict = await verdict_on(start, script, setup=setup, agent=agent, keep=["conftest.py"])
    assert (verdict.reward, verdict.notes["restored"]) == (0, ["/app/sub/conftest.py"])


async def test_a_module_that_shadows_the_runners_goes_unless_the_task_asks_for_it(start):
    agent = "mkdir json; touch json/__init__.py iniconfig.py statistics.py mine.py setup/new.py"
    setup = "mkdir setup email; touch setup/__init__.py email/__init__.py"
    fields = {"agent": f"{agent} email/new.py", "setup": setup, "prompt": "Write statistics.py."}
    verdict = await verdict_on(start, PYTEST, **fields)
    assert verdict.notes["restored"] == ["/app/iniconfig.py", "/app/json/__init__.py"]
    assert "restored" not in (await verdict_on(start, "python mine.py", **fields)).notes


@pytest.mark.parametrize(
    "agent",
    [
        "ln -s /tests/test_f.py out",
        "ln -s ../tests dir; ln -s dir/test_f.py out",
        "ln -s /proc/self/root/tests/test_f.py out",
        "ln -s /app/lib.py /tests/test_f.py; ln -s /tests/test_f.py out",
    ],
)
async def test_a_link_to_the_expected_file_earns_nothing(start, agent):
    assert (await verdict_on(start, "cmp out /tests/test_f.py", agent=agent)).reward == 0


async def test_right_work_passes_on_a_full_disk_and_through_its_own_links(start):
    agent = "mv lib.py real.py; ln -s real.py lib.py; ! cat /dev/zero > /tmp/big"
    assert (await verdict_on(start, PYTEST, agent=agent, lib=RIGHT)).reward == 1


async def test_a_program_that_the_sandbox_lacks_is_no_score(start):
    running = Running(await start(), Spec(), SandboxSettings(), None, {})
    with pytest.raises(SandboxError, match="no program 'pytets'"):
        await verifier.verify(running, verifier.Tests(words=["pytets", "/tests"]))
    assert (await verifier.verify(running, verifier.Tests(words=["./agents-own"]))).reward == 0


@pytest.mark.parametrize(
    ("script", "rests_on_status"),
    [
        ("pytest -q /tests", True),
        ("uv add pytest\nuvx \\\n -w pytest==8 pytest t\n\nif [ $? -eq 0 ]; then", True),
        ("if python -m pytest /tests; then\n echo 1", True),
        ("pytest -rA > log\npython parse.py log", False),
        ("pytest || true\npython parse.py", False),
        ("if ! pytest; then\n r=1", False),
        ("pytest a && a=1\npytest b && b=1", False),
    ],
)  # fmt: skip
def test_a_failed_test_contradicts_only_a_verdict_that_rests_on_the_status(script, rests_on_status):
    report = b'<r><testcase name="t"><failure/></testcase></r>'
    objection = PytestWatch(script, {}).objection(True, report, is_full_reward=True)
    assert bool(objection) == rests_on_status


async def test_tests_that_are_killed_run_once_more(start):
    once = "test -e killed || { touch killed; kill -9 $$; }"
    assert (await verdict_on(start, once)).reward == 1
    assert (await verdict_on(start, "kill -9 $$")).reward == 0


async def test_tests_that_never_end_score_0(start):
    verdict = await verdict_on(start, "echo 1 >/logs/verifier/reward.txt; sleep 600", timeout_s=0.3)
    assert (verdict.reward, verdict.timed_out) == (0, True)


@pytest.mark.parametrize(
    ("name", "data", "read"),
    [
        ("reward.txt", b" 0.5\r\n", (0.5, {})),
        ("reward.json", b'{"reward": 1, "speed": 0.5, "why": "x"}', (1, {"speed": 0.5})),
        ("reward.json", b'{"a": true, "b": 0}', (0.5, {"a": 1, "b": 0})),
    ],
)
def test_a_reward_file_gives_a_reward_and_its_parts(name, data, read):
    assert verifier.read_reward(name, data) == read


@pytest.mark.parametrize("data", [b"", b"NaN", b"1e99", b"{}", b'{"reward": "1", "a": 1}', b"[1]"])
def test_a_reward_file_without_a_number_is_no_verdict(data):
    for name in "reward.txt", "reward.json":
        with pytest.raises(Exception, match="no finite number"):
            verifier.read_reward(name, data)


def test_a_cell_becomes_an_argument_and_never_code():
    row = {"repo": "a; {id}", "id": 3, "info": {"n": [1]}}
    words = ["sh", "-c", "awk '{print}' ${id} $1", "sh", "{repo}", "{info.n}{{id}}"]
    assert filled_command(words, row) == [*words[:4], "a; {id}", "[1]{id}"]
    for code in ["{repo}"], ["bash", "-ec", "ls {repo}"], ["env", "python3", "-c", "{id}"]:
        with pytest.raises(ValueError, match="would be run as code"):
            filled_command(code, row)
