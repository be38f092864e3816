"""A judge's process is a fork of the launcher, and behaves as a new child of the service would."""

import asyncio
import contextlib
import os
import signal
import site

import psutil
import pytest

from rolloutd.plugins.process import PluginError, Process
from rolloutd.plugins.protocol import Setup
from tests.plugins.test_judges import judge_row, named, pool_for
from tests.support.loop import until

JUDGES = """
import os, random, sys
import numpy as np, psutil

def evaluates(context):
    return {"reward": 1, "value": [eval(context.options["text"])]}
"""
LAUNCHER = "psutil.Process(os.getppid()).ppid()"


@pytest.fixture
def evaluating(tmp_path):
    (tmp_path / "own.py").write_text(JUDGES)
    return lambda text: pool_for(tmp_path, named("own:evaluates", text=text), 30)


async def value_from(pool):
    return (await judge_row(pool, 0))[0].notes["value"][0]


@pytest.fixture
def evaluated(evaluating):
    """Each time in a new process."""

    async def evaluated(text):
        async with evaluating(text) as pool:
            return await value_from(pool)

    return evaluated


async def test_it_has_the_services_present_variables_folder_and_stderr(
    evaluated, monkeypatch, tmp_path, capfd
):
    monkeypatch.setenv("EARLIER", "1")
    launcher = await evaluated(LAUNCHER)
    monkeypatch.delenv("EARLIER")
    monkeypatch.setenv("LATER", "2")
    monkeypatch.chdir(tmp_path)

    seen = await evaluated(f"{LAUNCHER}, dict(os.environ), os.getcwd(), os.write(1, b'said')")

    assert list(seen[:3]) == [launcher, dict(os.environ), str(tmp_path)]
    assert capfd.readouterr() == ("", "said")


async def test_processes_share_no_state_and_no_random_numbers(evaluated):
    text = "hasattr(os, 'mark'), setattr(os, 'mark', 1), random.random(), np.random.random()"

    first, second = [await evaluated(text) for _ in range(2)]

    assert (first[0], second[0]) == (False, False)
    assert len({*first[2:], *second[2:]}) == 4


async def test_a_program_that_a_judge_starts_gets_none_of_its_sockets(evaluated):
    assert await evaluated("os.system('ls -l /proc/self/fd/[3-9]* 2>&1 | grep -q socket')")


async def test_a_launcher_that_is_killed_ends_no_process_and_is_replaced(evaluating, evaluated):
    launcher = psutil.Process(await evaluated(LAUNCHER))
    async with evaluating("os.getpid()") as pool:
        before = await value_from(pool)
        launcher.send_signal(signal.SIGKILL)
        until(lambda: launcher.status() == psutil.STATUS_ZOMBIE)

        assert await value_from(pool) == before
    assert await evaluated(LAUNCHER) != launcher.pid


async def test_a_package_that_is_installed_later_gets_a_new_launcher(
    evaluated, monkeypatch, tmp_path
):
    launcher = await evaluated(LAUNCHER)
    monkeypatch.setattr(site, "USER_SITE", str(tmp_path / "packages"))
    assert await evaluated(LAUNCHER) == launcher

    (tmp_path / "packages").mkdir()

    assert await evaluated(LAUNCHER) != launcher


async def test_a_judge_that_kills_its_tether_fails_with_a_cause(evaluated):
    with pytest.raises(PluginError, match="lost its process"):
        await evaluated("os.kill(os.getppid(), 9), os._exit(0)")


async def test_a_start_that_is_cancelled_at_any_point_leaves_no_process(evaluated):
    launcher = psutil.Process(await evaluated(LAUNCHER))
    for turns in range(20):
        starting = asyncio.create_task(Process.start(Setup(".", {}, {}, {})))
        for _ in range(turns):
            await asyncio.sleep(0)
        starting.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await (await starting).close()

    assert await evaluated(LAUNCHER) == launcher.pid
    until(lambda: not launcher.children())
