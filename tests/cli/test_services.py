"""The commands, as real processes."""

import json
import signal
import socket
import subprocess
import sys

import psutil
import pytest

import rolloutd
from rolloutd.demo import run_demo_against
from tests.support.cluster import ADMIN_KEY, free_port, questions, rows_of, task
from tests.support.loop import until
from tests.support.processes import are_gone

pytestmark = pytest.mark.slow

ROLLOUTD = [sys.executable, "-m", "rolloutd"]


@pytest.fixture
def launch(tmp_path):
    """Starts a command in the config's folder. Its output goes to `process.log`."""
    processes = []

    def launch(*words):
        log = tmp_path / f"{len(processes)}.log"
        with log.open("wb") as output:
            process = subprocess.Popen([*ROLLOUTD, *words], cwd=tmp_path, stderr=output)
        process.log = log
        processes.append(process)
        return process

    yield launch
    for process in processes:
        process.kill()
        process.wait()


def test_up_keeps_its_data_through_ctrl_c_and_sigkill_and_leaves_no_orphans(cluster, launch):
    cluster.configure(task(judge="plugins:constant"), lease_s=2, stall_timeout_s=600)
    cluster.write_config(redis_url=None, inference={"urls": [cluster.add_simulator().url]})

    for step, ending in enumerate([signal.SIGINT, signal.SIGKILL, signal.SIGTERM], start=1):
        up = launch("up", "run.yaml")
        assert rows_of(cluster.step(step)) == [2 * step - 2, 2 * step - 1]
        children = psutil.Process(up.pid).children(recursive=True)
        assert len(children) >= 3

        up.send_signal(ending)

        assert up.wait(30) == (-ending if ending == signal.SIGKILL else 0)
        until(lambda children=children: are_gone(children))
        assert "Traceback" not in up.log.read_text()
        assert "WARNING" not in up.log.read_text().partition("batch ")[2]


def test_the_embedded_redis_is_started_again_after_sigkill_with_every_write(cluster, launch):
    cluster.configure(stall_timeout_s=600)
    cluster.write_config(redis_url=None, inference={"urls": [cluster.add_simulator().url]})
    up = launch("up", "run.yaml")
    cluster.step(1)
    children = psutil.Process(up.pid).children(recursive=True)

    next(child for child in children if child.name().endswith("-server")).kill()

    assert rows_of(cluster.step(2)) == [2, 3]
    assert cluster.batch(1).replayed
    assert "starting it again" in up.log.read_text()


def test_sigterm_hands_the_tokens_back_long_before_the_lease_runs_out(cluster, launch):
    buffer = cluster.start(workers=0, lease_s=600)
    cluster.write_config(inference={"urls": [cluster.add_simulator().url]})
    cluster.simulator.faults(hold_all_at=3)
    inference = launch("inference", "run.yaml")
    cluster.leave_request(1, 2)
    cluster.simulator.until_held(4)

    inference.terminate()

    assert inference.wait(30) == 0
    assert buffer.status().counts["aborted"] == 2
    assert {r["tokens"] for group in cluster.stored().values() for r in group["rollouts"]} == {3}


def test_buffer_inference_and_simulate_run_apart(cluster, launch):
    port = free_port()
    cluster.configure()
    cluster.write_config(inference={"urls": [f"http://127.0.0.1:{port}"], "startup_timeout_s": 60})
    flags = f"--port {port} --admin-api-key {ADMIN_KEY} --speedup 30"
    launch("simulate", "--model-path", str(cluster.model_dir), *flags.split())
    services = launch("inference", "run.yaml"), launch("buffer", "run.yaml")

    assert rows_of(cluster.batch(1)) == [0, 1]

    for service in services:
        service.terminate()
        assert service.wait(30) == 0


def test_generate_accounts_for_every_row_once_though_it_is_killed_half_way(
    cluster, launch, tmp_path
):
    rows = questions(150)
    rows[7]["question"] = "x" * 99
    filter_ = {"name": "plugins:every_nth_row", "options": {"n": 4}}
    cluster.configure(
        task(
            rows=rows,
            judge="plugins:fails_while_flagged",
            filter=filter_,
            dataset={"max_prompt_tokens": 50},
        )
    )
    cluster.write_config(inference={"urls": [cluster.add_simulator().url]})
    (tmp_path / "busy").touch()
    cluster.simulator.faults(hold_next_at=[1000] * 100, hold_all_at=3)
    out, command = tmp_path / "out.jsonl", ("generate", "run.yaml", "--out", "out.jsonl")
    killed = launch(*command)
    until(lambda: out.exists() and out.read_text().count("\n") >= 64, timeout=60)
    killed.kill()
    with out.open("a") as file:
        file.write('{"torn')
    cluster.simulator.faults()

    assert launch(*command).wait(60) == 0

    lines = [json.loads(line) for line in out.read_text().splitlines()]
    expected = {row: "filtered" if row % 4 else "completed" for row in range(150)} | {
        1: "failed",
        7: "failed",
    }
    assert sorted((line["row"], line["group_status"]) for line in lines) == sorted(
        [*expected.items()] * 2
    )
    assert any(
        "line 8: its 1" in line["error"] for line in lines if line["row"] == 7 and line["error"]
    )
    assert (launch(*command).wait(60), len(out.read_text().splitlines())) == (0, 300)
    assert (tmp_path / "out.jsonl.state" / "cut.txt").read_text().endswith('{"torn')


@pytest.mark.parametrize(
    ("dataset", "inference"),
    [({"sampler": "curriculum:only_row_0"}, {}), ({}, {"start_released": True})],
    ids=["sampler", "start_released"],
)
def test_generate_sets_aside_what_is_meant_for_a_trainer(
    cluster, launch, tmp_path, dataset, inference
):
    (tmp_path / "curriculum.py").write_text("def only_row_0(context): return context.row == 0")
    cluster.configure(task(rows=3, group_size=1, dataset=dataset), stall_timeout_s=10)
    cluster.write_config(inference={"urls": [cluster.add_simulator().url]} | inference)

    process = launch("generate", "run.yaml", "--out", "out.jsonl")

    assert process.wait(60) == 0, process.log.read_text()
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert sorted(json.loads(line)["row"] for line in lines) == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("changed", ["out.jsonl", "sums.jsonl"])
def test_generate_calls_no_file_complete_that_is_not_its_inputs_result(
    cluster, launch, tmp_path, changed
):
    cluster.configure(task(rows=3, group_size=1))
    cluster.write_config(inference={"urls": [cluster.add_simulator().url]})
    command = ("generate", "run.yaml", "--out", "out.jsonl")
    assert launch(*command).wait(60) == 0
    (tmp_path / changed).write_text((tmp_path / changed).read_text().replace("What", "Whet"))

    again = launch(*command)

    assert again.wait(60) == 1
    assert "Delete it to begin again" in again.log.read_text()


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as server:
        yield server.getsockname()[1]


BAD_INPUT = {
    "config": (lambda _: {"prodution": {"strategy": "sync"}}, "did you mean 'production'?"),
    "dataset": (lambda _: {"tasks": [{"dataset": "absent.jsonl"}]}, "absent.jsonl: No such file"),
    "model": (lambda _: {"model": "./absent"}, "absent does not exist"),
    "grpc port": (
        lambda port: {"buffer": {"grpc_port": port}},
        "grpc_port): Address already in use",
    ),
    "http port": (
        lambda port: {"buffer": {"http_port": port}},
        "http_port): Address already in use",
    ),
    "redis": (
        lambda _: {"redis_url": f"redis://:hunter2@127.0.0.1:{free_port()}"},
        "cannot reach Redis at 127.0.0.1:",
    ),
    "engine": (
        lambda _: {
            "inference": {"urls": [f"http://127.0.0.1:{free_port()}"], "startup_timeout_s": 0.3}
        },
        "cannot reach a server at http://127.0.0.1:",
    ),
    "judge": (
        lambda _: {"tasks": [{"dataset": "sums.jsonl", "judge": "maths"}]},
        "did you mean 'math'",
    ),
}


@pytest.mark.parametrize("case", BAD_INPUT)
def test_bad_input_gives_one_message_and_no_traceback(cluster, launch, taken_port, case):
    changes, words = BAD_INPUT[case]
    cluster.configure(stall_timeout_s=600)
    cluster.write_config(**changes(taken_port))

    up = launch("up", "run.yaml")

    assert up.wait(60) == 1
    *logged, last = up.log.read_text().splitlines()
    assert last.startswith("error: ")
    assert words in last
    assert all(" INFO " in line for line in logged)
    assert "hunter2" not in last


def test_a_missing_config_file_is_named(launch):
    up = launch("up", "absent.yaml")

    assert up.wait(60) == 1
    assert (
        up.log.read_text()
        == "error: cannot read the config absent.yaml: No such file or directory\n"
    )


def test_the_client_needs_no_extra_and_the_command_says_how_to_get_one():
    program = (
        "import sys, rolloutd\n"
        "heavy = {'pydantic', 'redis', 'aiohttp', 'torch', 'transformers'}\n"
        "print(sorted(heavy & set(sys.modules)))\n"
        "sys.modules['typer'] = None\n"
        "import rolloutd.cli; rolloutd.cli.main()"
    )

    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert result.stdout == "[]\n"
    assert result.stderr.endswith("pip install '.[server]'\n")


def test_the_demo_prints_a_row_for_each_step(model_dir, tmp_path):
    command = [*ROLLOUTD, "demo", "--model", str(model_dir), "--steps", "3"]

    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=110)

    assert [line.split()[0] for line in output.splitlines()[1:]] == ["step", "1", "2", "3"]
    assert list(tmp_path.iterdir()) == []


def test_the_demo_refuses_to_rewind_a_run_that_is_not_its_own(cluster):
    cluster.start()
    cluster.batch(1)

    done = subprocess.run(
        [*ROLLOUTD, "demo", "--address", cluster.address], capture_output=True, text=True
    )

    assert f"would rewind the run '{cluster.run}'" in done.stderr
    assert (done.returncode, cluster.client.status().train_step) == (1, 1)


def test_the_demo_leaves_alone_a_run_of_its_name_that_another_trainer_has_trained(cluster):
    cluster.run = "demo"
    buffer = cluster.start()
    cluster.step(1)

    with pytest.raises(rolloutd.Conflict, match="another trainer has taken to step 1"):
        run_demo_against(cluster.address, str(cluster.model_dir), 0, cluster.folder)

    assert buffer.status().model_step == 1
