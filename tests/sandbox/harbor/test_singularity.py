"""The real Harbor on a real provider: its singularity environment, with conda-forge's Apptainer."""

import asyncio
import os
import shlex
import shutil

import pytest

import rolloutd
from rolloutd.sandbox.base import SandboxLost, Spec
from rolloutd.sandbox.harbor_provider import Harbor
from rolloutd.system import conda
from tests.inference.agents.test_agents import one_rollout
from tests.sandbox.contract import SLEEPERS, Contract, sh, until_prints
from tests.sandbox.harbor import sif
from tests.sandbox.harbor.conftest import CACHE
from tests.sandbox.test_rollouts import bash
from tests.support.harbor import EXAMPLES
from tests.support.loop import until
from tests.support.processes import descendants

pytestmark = pytest.mark.sandboxes


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    folder = tmp_path_factory.mktemp("apptainer")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(CACHE))
        programs = asyncio.run(conda.fetched("Apptainer", "apptainer 1.*", "Try again")) / "bin"
        patch.undo()
        words = [str(programs / "singularity")]
        if os.getuid() == 0:
            # Apptainer wants a range of ids for root, which only its own mount namespace is given.
            (ids := folder / "ids").write_text("root:1000000:65536\n")
            bind = 'mount --bind "$0" /etc/subuid && mount --bind "$0" /etc/subgid && exec "$@"'
            words = ["unshare", "--mount", "sh", "-c", bind, str(ids), *words]
        (folder / "singularity").write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
        (folder / "singularity").chmod(0o755)
        patch.setenv("PATH", os.pathsep.join([str(folder), os.environ["PATH"], str(programs)]))
        patch.setenv("APPTAINER_CONFIGDIR", str(folder / "config"))
        patch.setenv("APPTAINER_CACHEDIR", str(folder / "cache"))
        sif.build(folder / "image.sif")
        yield str(folder / "image.sif")


@pytest.fixture
def options(real_python):
    return {"environment": "singularity", "python": real_python}


@pytest.fixture
async def start(options, image, tmp_path):
    provider = Harbor(options, tmp_path)
    yield lambda **fields: provider.start(Spec(image=image, network=True, **fields))
    await provider.close()
    assert not inits()
    assert not list(tmp_path.glob("harbor/singularity/*"))


def inits():
    return descendants(lambda one: one.name() == "appinit")


class TestContract(Contract):
    pass


async def test_a_kill_from_outside_is_never_a_result(start):
    sandbox = await start()
    running = asyncio.create_task(sh(sandbox, "sleep 600"))
    await until_prints(sandbox, SLEEPERS, b"1")
    (init,) = inits()
    init.kill()
    with pytest.raises(SandboxLost):
        await running


async def test_running_out_of_memory_is_a_result(start):
    hog = "python3 -c 'import time; held = b\"x\" * (600 << 20); time.sleep(600)'"
    output = await sh(await start(memory_mb=400), hog)
    assert (output.exit_code, output.out_of_memory) == (137, True)


@pytest.fixture
def greeting(cluster, options, image):
    folder = cluster.folder / "tasks" / "write-greeting"
    shutil.copytree(EXAMPLES / "tasks" / folder.name, folder)
    sandbox = {"provider": "harbor", "options": options, "image": image, "network": True}
    fields = {"name": "greeting", "group_size": 1, "sampling": {"max_tokens": 4000}}
    cluster.configure({"dataset": str(folder.parent), "sandbox": sandbox, **fields})
    cluster.settings["token"] = "writer"
    cluster.client.close()
    cluster.client = rolloutd.Client(cluster.address, "writer", connect_timeout=20)
    cluster.start_buffer()
    cluster.start_inference(cluster.add_simulator())
    cluster.until_ready(1, timeout=120)


@pytest.mark.parametrize(
    ("commands", "reward"),
    [
        ([(EXAMPLES / "tasks/write-greeting/solution/solve.sh").read_text()], 1),
        ([], 0),
        (["while :; do echo 1 > /logs/verifier/reward.txt; sleep 0.01; done 2>&- &"], 0),
        (["echo 'good morning' > greeting.txt", "kill -9 -1"], 0),
    ],
    ids=["solution", "idle", "plants a verdict", "kills its sandbox"],
)
@pytest.mark.usefixtures("greeting")
def test_a_harbor_task_is_scored(cluster, commands, reward):
    cluster.simulator.script(*bash(*commands))
    rollout = one_rollout(cluster)
    assert (rollout.reward, rollout.metadata["tool_calls"]) == (reward, len(commands))
    until(lambda: not inits())
