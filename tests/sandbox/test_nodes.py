"""Sandboxes on nodes that differ from the usual one, and on a node that is killed."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from rolloutd.sandbox.base import Spec
from rolloutd.sandbox.bubblewrap import Bubblewrap
from tests.cli.test_services import launch  # noqa: F401 - a fixture
from tests.sandbox.contract import sh
from tests.sandbox.test_rollouts import bash, held_in_turn, sandboxed
from tests.support.loop import until
from tests.support.processes import are_gone

ROOT = Path(__file__).parents[2]
OPEN = "import asyncio, rolloutd.sandbox.bubblewrap as b; asyncio.run(b.Bubblewrap().open())"
needs_root = pytest.mark.skipif(os.getuid() != 0, reason="it becomes another user")


@pytest.mark.slow
def test_an_episode_outlives_the_sigkill_of_its_node_which_leaves_nothing(
    cluster, launch, monkeypatch  # noqa: F811
):  # fmt: skip
    judge = {"name": "script", "options": {"command": "cmp word out"}}
    cluster.start(sandboxed(judge=judge), workers=0, lease_s=2, stall_timeout_s=120)
    cluster.write_config(inference={"urls": [cluster.add_simulator().url]})
    (scratch := cluster.folder / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    mounts, node = Path("/proc/self/mountinfo").read_text(), launch("inference", "run.yaml")
    cluster.until_ready(1, timeout=90)
    turns = bash("head -c 2 word > out; setsid sleep 600 &", "tail -c +3 word >> out")
    waiting = held_in_turn(cluster, turns, 2)
    until(
        lambda: (
            cluster.records()[1]["rollouts"][0].get("tokens", 0) > len(cluster.simulator.turns[0])
        )
    )
    family = psutil.Process(node.pid).children(recursive=True)
    assert "sleep" in [one.name() for one in family]

    node.kill()

    until(lambda: are_gone(family))
    assert Path("/proc/self/mountinfo").read_text() == mounts
    assert not list(scratch.rglob("*out*"))
    (successor := cluster.add_simulator()).script(*turns)
    cluster.start_inference(successor)
    assert waiting.result().reward == 1
    assert len(successor.requests) == 2


@pytest.mark.slow
async def test_where_no_sandbox_can_run_the_error_has_the_remedy(start):
    """A sandbox is such a place, as it may make no user namespace."""
    sandbox = await start(read=[ROOT / "services"], env={"PYTHONPATH": str(ROOT / "services")})
    error = (await sh(sandbox, f"python -c '{OPEN}'")).stderr.decode()
    assert "SetupError: no sandbox can start: no user namespace can be made" in error
    assert "compose.sandbox.yml" in error


@pytest.mark.sandboxes
async def test_bubblewrap_is_fetched_if_the_path_has_none(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    await (provider := Bubblewrap()).open()
    sandbox = await provider.start(Spec())
    assert (await sh(sandbox, "echo inside")).stdout == b"inside\n"
    await sandbox.stop()
    assert list(tmp_path.glob("rolloutd/bubblewrap/bin/bwrap"))


@pytest.mark.slow
@needs_root
@pytest.mark.parametrize(
    "rights", ["--reuid=4321 --regid=4321 --clear-groups", "--bounding-set=-sys_admin"]
)
def test_all_holds_for_a_plain_user_and_for_the_root_of_a_container(rights):
    """The user gets a view in which the folders above Python and the tests are open."""
    view = ["--dev-bind", "/", "/"]
    needed = [Path(sys.base_prefix), ROOT]
    closed = {up for path in needed for up in path.parents if not up.stat().st_mode & 0o001}
    view += [word for folder in sorted(closed) for word in ("--tmpfs", folder)]
    view += [word for path in needed for word in ("--dir", path.parent, "--bind", path, path)]
    tests = ["tests/sandbox/test_bubblewrap.py", "tests/sandbox/test_verifier.py"]
    options = ["-q", "-pno:cacheprovider", "-m", "sweep or not slow"]
    pytest_words = [sys.executable, "-m", "pytest", *options, *tests]
    with tempfile.TemporaryDirectory() as home:
        Path(home).chmod(0o777)
        done = subprocess.run(
            [shutil.which("bwrap"), *view, "setpriv", *rights.split(), *pytest_words],
            cwd=ROOT,
            env={"HOME": home, "TMPDIR": home, "PATH": os.defpath, "USER": "tester"},
            capture_output=True,
            text=True,
            timeout=110,
        )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-1000:]
