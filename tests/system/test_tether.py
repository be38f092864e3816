"""A command never outlives its tether, however early that is stopped."""

import asyncio
import os
import subprocess
import sys

import psutil
import pytest
import uvloop

from rolloutd.system import tether
from rolloutd.system.child import start_tethered
from tests.support.loop import until

SIGNALLED_AS_IT_STARTS = """
import runpy, signal, subprocess, sys
start = subprocess.Popen
subprocess.Popen = lambda *a, **k: [start(*a, **k), signal.raise_signal(signal.SIGTERM)][0]
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_sigterm_just_after_the_start_ends_the_command():
    command = [sys.executable, "-c", SIGNALLED_AS_IT_STARTS, tether.__file__, "5", "sleep", "30"]

    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        assert process.wait(20) == 128 + 15  # The command's status, which the tether passes on.


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_a_cancelled_start_leaves_no_process(run):
    def sleepers():
        found = psutil.process_iter(["cmdline"])
        return [one for one in found if one.info["cmdline"] == ["sleep", seconds]]

    async def cancel_late():
        starting = asyncio.create_task(start_tethered(["sleep", seconds], 0))
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        until(sleepers)  # A busy loop lets the tether get this far.
        starting.cancel()
        await asyncio.wait([starting])
        return starting.cancelled()

    seconds = f"30.{os.getpid()}"

    assert run(cancel_late())
    assert not sleepers()
