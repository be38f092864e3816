"""Whatever a judge raises or starts, its call ends with the cause, and leaves no process behind."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from rolloutd.plugins.pool import PluginError
from tests.plugins.test_judges import judge_row, named, pool_for
from tests.support.loop import until

JUDGES = """
import asyncio, os, subprocess, sys, time
from pathlib import Path


def note(pid):
    with Path(__file__).with_name("children").open("a") as children:
        print(pid, file=children)


def starts_children(context):
    if (forked := os.fork()) == 0:
        time.sleep(1000)
    note(forked)
    note(subprocess.Popen(["sleep", "1000"], start_new_session=True).pid)
    daemon = "sleep 1000 >/dev/null 2>&1 & echo $!"
    note(int(subprocess.check_output(daemon, shell=True, start_new_session=True)))
    if context.options["then"] == "crash":
        os._exit(7)
    if context.options["then"] == "hang":
        time.sleep(1000)
    return 1


def forks_and_both_return(context):
    if forked := os.fork():
        os.waitpid(forked, 0)
    return context.group.row


async def raises(context):
    if context.group.row == 0:
        raise eval(context.options["error"])
    return 1
"""


@pytest.fixture
def children(tmp_path):
    """Gives the processes that the judge started. Any that outlive the test are ended."""
    (tmp_path / "own.py").write_text(JUDGES)
    (noted := tmp_path / "children").touch()

    def children():
        return list(map(int, noted.read_text().split()))

    yield children
    for pid in filter(psutil.pid_exists, children()):
        os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("then", "timeout_s", "cause"),
    [("crash", 1000, "ended its process with status 7"), ("hang", 1, "did not finish within 1 s")],
)
async def test_the_children_of_a_failed_call_end_with_it(
    tmp_path, children, then, timeout_s, cause
):
    async with pool_for(tmp_path, named("own:starts_children", then=then), timeout_s) as pool:
        with pytest.raises(PluginError, match=cause):
            await judge_row(pool, 0)

        assert children()
        assert not any(map(psutil.pid_exists, children()))


async def test_a_judges_children_live_between_calls_and_end_with_the_service(tmp_path, children):
    async with pool_for(tmp_path, named("own:starts_children", then="return"), 30) as pool:
        await judge_row(pool, 0)
        await judge_row(pool, 1)
        assert list(map(psutil.pid_exists, children())) == [True] * 6

    assert not any(map(psutil.pid_exists, children()))


def test_a_judges_children_end_when_the_service_is_killed(tmp_path, children):
    service = (
        "import uvloop\n"
        "from rolloutd.config import Config\n"
        "from rolloutd.plugins.pool import open_plugins\n"
        "from rolloutd.v1.rollout_pb2 import Group\n"
        "judge = {'name': 'own:starts_children', 'options': {'then': 'hang'}}\n"
        "settings = {'model': 'm', 'tasks': [{'judge': judge}]}\n"
        "async def main():\n"
        "    async with open_plugins(Config.model_validate(settings)) as pool:\n"
        "        await pool.judge('default', Group(rollouts=[{}]))\n"
        "uvloop.run(main())\n"
    )
    with subprocess.Popen([sys.executable, "-c", service], cwd=tmp_path) as process:
        try:
            until(lambda: len(children()) == 3, timeout=60)
        finally:
            process.kill()

    assert until(lambda: not any(map(psutil.pid_exists, children())))


@pytest.mark.usefixtures("children")
async def test_a_fork_that_returns_gives_no_second_answer(tmp_path):
    async with pool_for(tmp_path, "own:forks_and_both_return", 30) as pool:
        assert [(await judge_row(pool, row))[0].reward for row in range(3)] == [0, 1, 2]


@pytest.mark.usefixtures("children")
@pytest.mark.parametrize(
    "error", ["SystemExit('no')", "asyncio.CancelledError('no')", "BaseException('no')"]
)
async def test_whatever_a_judge_raises_is_the_cause_of_its_failure(tmp_path, error):
    async with pool_for(tmp_path, named("own:raises", error=error), 30) as pool:
        with pytest.raises(PluginError, match=r"raised (SystemExit|CancelledError|BaseException)"):
            await judge_row(pool, 0)

        assert (await judge_row(pool, 1))[0].reward == 1
