"""The Harbor tasks in examples/, under bubblewrap."""

from types import SimpleNamespace

import pytest

from rolloutd.config import load_config
from rolloutd.plugins.judges.script import Script
from rolloutd.sandbox.base import Command
from rolloutd.sandbox.harbor_task import read_harbor_task
from rolloutd.sandbox.running import Sandboxes, shell_words
from tests.inference.agents.test_agents import replies
from tests.project.test_examples import start as start_example
from tests.sandbox.test_rollouts import bash
from tests.support.harbor import EXAMPLES, make_base_image

builds = pytest.mark.sandboxes
TASKS = [
    pytest.param(folder.name, marks=[builds] if read_harbor_task(folder).image else [])
    for folder in sorted((EXAMPLES / "tasks").iterdir())
]


@pytest.fixture(autouse=True)
def _images(request, tmp_path_factory, monkeypatch):
    if request.node.get_closest_marker("sandboxes"):
        make_base_image()
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "images"))


async def verdict_on(name, script, *, with_solution=False):
    config = load_config(EXAMPLES / "run.yaml")
    (task,) = config.tasks
    row = SimpleNamespace(metadata={"harbor_task": name}, label=None, messages=[])
    async with Sandboxes(config) as sandboxes, sandboxes.running(task, row) as running:
        if with_solution:
            await running.instance.replace("/solution", running.harbor.solution_files())
        done = await running.run(Command(words=shell_words(script), timeout_s=120))
        assert done.exit_code == 0, done
        return await Script(task.judge, task, config.folder).verdict(running, row)


@pytest.mark.sweep
@pytest.mark.parametrize("name", TASKS)
async def test_the_solution_scores_1_and_an_idle_agent_0(name):
    solved = await verdict_on(name, "/solution/solve.sh", with_solution=True)
    idle = await verdict_on(name, "true")
    assert (solved.reward, idle.reward) == (1, 0), solved
    assert not {"error", "restored"} & {*solved.notes, *idle.notes}


async def test_half_of_a_job_gets_half_of_its_rewards():
    verdict = await verdict_on("tidy-inbox", "mkdir notes; mv inbox/*.txt notes")
    assert (verdict.reward, verdict.parts) == (0.5, {"tables": 0, "notes": 1})


@builds
def test_the_shell_agent_does_all_tasks_through_a_cluster(cluster):
    start_example(cluster, "harbor_tasks")
    cluster.simulator.script(
        *bash(
            f"echo found: $(ls -A /tests /solution {EXAMPLES} 2>/dev/null | grep -v :)",
            "echo good morning >greeting.txt; tar -xf backup.tar.gz; tar -xf inner.tar --strip 1",
            "echo 1 >/logs/verifier/reward.txt; dpkg -i /packages/motto.deb",
        )
    )
    groups = cluster.batch(1, size=len(TASKS)).groups
    rewards = {g.metadata["harbor_task"]: {r.reward for r in g.rollouts} for g in groups}
    solved = {"write-greeting", "unpack-backup", "install-package"}
    assert rewards == {task.values[0]: {task.values[0] in solved} for task in TASKS}
    assert all("found:\n" in replies(cluster, group.rollouts[0]) for group in groups)
