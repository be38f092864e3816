"""The wall clock steps an hour, and no duration notices."""

import subprocess

import pytest

from tests.support.loop import until
from tests.support.wall_clock import WallClock

HOUR = 3600
EITHER_WAY = pytest.mark.parametrize("step_s", [HOUR, -HOUR], ids=["forward", "back"])


@pytest.fixture
def clock(tmp_path):
    return WallClock(tmp_path / "clock")


@pytest.fixture
def launch(cluster, clock):
    """Starts a module under `clock`. Its log is `process.log`."""
    processes = []

    def launch(*words):
        log = cluster.folder / f"{len(processes)}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(clock.command(*words), cwd=cluster.folder, stderr=output)
        process.log = log
        processes.append(process)
        return process

    yield launch
    for process in processes:
        process.kill()
        process.wait()


@EITHER_WAY
def test_a_node_and_a_trainer_work_through_a_step(cluster, clock, launch, step_s):
    cluster.start(workers=0, stall_timeout_s=600)
    cluster.write_config(inference={"urls": [cluster.add_simulator().url]})
    cluster.simulator.faults(hold_all_at=3)
    (cluster.folder / "trainer.py").write_text(
        "import pathlib, sys, time, rolloutd\n"
        "buffer, began = rolloutd.Client(sys.argv[1]), time.time()\n"
        "buffer.produce_batch(train_step=1, batch_size=2, timeout=100)\n"
        "buffer.status(timeout=100)\n"
        "pathlib.Path('seen').write_text(str(time.time() - began))\n"
    )
    node, trainer = launch("rolloutd", "inference", "run.yaml"), launch("trainer", cluster.address)
    until(lambda: len(cluster.simulator.state.engine.held) == 4, 60)

    clock.step(step_s)
    cluster.simulator.faults()

    assert trainer.wait(30) == 0, trainer.log.read_text()
    assert float((cluster.folder / "seen").read_text()) == pytest.approx(step_s, abs=HOUR / 2)
    assert len(cluster.simulator.requests) == 4
    assert "WARNING" not in node.log.read_text()
