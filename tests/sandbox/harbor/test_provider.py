"""How sandboxes start and end, on a stand-in for Docker."""

import asyncio
import subprocess
import sys

import psutil
import pytest

from rolloutd.errors import SetupError
from rolloutd.sandbox.base import SandboxError, SandboxLost, SandboxUnavailable, Spec
from tests.sandbox.contract import sh
from tests.support.loop import until
from tests.support.processes import are_gone, descendants

SERVICE = """
import asyncio, pathlib, sys
from rolloutd.sandbox.base import Spec
from rolloutd.sandbox.harbor_provider import Harbor

async def main():
    await Harbor({"python": sys.argv[1]}, pathlib.Path(sys.argv[2])).start(Spec(image="a"))
    print("started", flush=True)
    await asyncio.Event().wait()

asyncio.run(main())
"""


@pytest.fixture
def service(python, engine, tmp_path):
    """Another process, which holds a sandbox."""
    command = [sys.executable, "-c", SERVICE, python, tmp_path / "state"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"started\n"
        yield psutil.Process(process.pid)
        process.kill()


def worker_of(process):
    """The tether, and the worker under it."""
    script = "harbor_provider/worker.py"
    return descendants(lambda one: "".join(one.cmdline()).endswith(script), process)


def owners(tmp_path):
    return list(tmp_path.glob("state/harbor/docker/*"))


async def test_stop_does_not_wait_for_the_removal_and_close_does(provider, start, engine, tmp_path):
    sandbox = await start()
    engine.fault("slow")
    await sandbox.stop()
    await sandbox.stop()
    assert len(engine.projects()) == 1
    engine.fault("slow", False)
    await provider.close()
    assert (engine.projects(), list(engine.folder.glob("images/*")), owners(tmp_path)) == (
        {},
        [],
        [],
    )


async def test_a_cancelled_start_leaves_nothing(provider, start, engine, tmp_path):
    engine.fault("slow")
    starting = asyncio.create_task(start())
    await asyncio.to_thread(until, (engine.folder / "starting").exists)
    starting.cancel()
    await asyncio.wait([starting])
    engine.fault("slow", False)
    await provider.close()
    assert (engine.projects(), owners(tmp_path)) == ({}, [])


async def test_the_container_has_its_limits_and_no_network(start, engine):
    await start(processes=100)
    (project,) = engine.projects().values()
    assert (project["main"]["pids_limit"], project["main"]["network_mode"]) == (132, "none")


def test_the_sandboxes_of_a_killed_service_are_removed_at_once(service, engine):
    worker = worker_of(service)
    service.kill()
    until(lambda: are_gone(worker))
    assert engine.projects() == {}


async def test_open_removes_what_the_dead_have_left(service, make, start, engine, tmp_path):
    (theirs,) = engine.projects()
    ours = await start()
    assert len(engine.projects()) == 2

    for process in (processes := [*worker_of(service), service]):
        process.suspend()
    for process in processes:
        process.kill()
    until(lambda: are_gone(processes))
    assert theirs in engine.projects()
    await (later := make()).open()
    await later.close()

    assert theirs not in engine.projects()
    assert len(owners(tmp_path)) == 1
    await ours._channel.check()


async def test_a_sandbox_that_could_not_be_removed_is_removed_later(make, provider, start, engine):
    sandbox = await start()
    engine.fault("down")
    await sandbox.stop()
    await provider.close()
    engine.fault("down", False)
    assert len(engine.projects()) == 1
    await make().open()
    assert engine.projects() == {}


async def test_a_worker_that_dies_loses_its_sandboxes_and_is_replaced(start, engine):
    sandbox = await start()
    (old,) = engine.projects()
    worker_of(psutil.Process())[-1].kill()
    with pytest.raises(SandboxLost, match="has ended"):
        await sh(sandbox, "true")
    assert (await sh(await start(), "true")).exit_code == 0
    assert old not in engine.projects()


async def test_an_engine_that_is_down_is_an_outage_and_never_a_result(make, start, engine):
    sandbox = await start()
    engine.fault("down")
    with pytest.raises(SetupError, match="Docker daemon is not running"):
        await make().open()
    with pytest.raises(SandboxUnavailable, match="Docker daemon is not running"):
        await start()
    with pytest.raises(SandboxLost, match="Cannot connect"):
        await sh(sandbox, "true")
    engine.fault("down", False)
    await start()


async def test_an_exhausted_pool_of_networks_is_an_outage_with_a_remedy(start, engine):
    engine.fault("no-networks")
    with pytest.raises(SandboxUnavailable, match="default-address-pools"):
        await start(network=True)


async def test_a_dockerfile_that_does_not_build_is_the_rows_fault(start, tmp_path):
    (folder := tmp_path / "image").mkdir()
    (folder / "Dockerfile").write_text("FROM base\nRUN false\n")
    with pytest.raises(SandboxError, match="failed to solve"):
        await start(image=folder)


async def test_a_start_has_a_time_limit(start, engine):
    engine.fault("slow")
    with pytest.raises(SandboxError, match=r"did not start in 0\.5 s"):
        await start(build_timeout_s=0.5)
    engine.fault("slow", False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"environment": "dokker"}, "no such environment; it has .*docker"),
        ({"arguments": {"colour": "red"}}, "Unknown option 'colour'"),
        ({"python": "no-such-python"}, "cannot run no-such-python"),
        ({"python": sys.executable}, "harbor"),
    ],
)
async def test_open_says_what_is_wrong_with_the_options(make, options, message):
    with pytest.raises(SetupError, match=message):
        await make(**options).open()


async def test_an_environment_that_cannot_cut_off_the_network_is_refused(make):
    with pytest.raises(SandboxError, match="'no-network' is not supported"):
        await make(environment="singularity").start(Spec(image="a"))


@pytest.mark.parametrize("python", ["double"], indirect=True)
async def test_a_sandbox_that_is_this_machine_is_refused_before_anything_changes(make):
    with pytest.raises(SandboxError, match="share this machine's processes or files"):
        await make(environment="singularity").start(Spec(image="a", network=True))
