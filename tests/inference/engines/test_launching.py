"""Launching and supervising SGLang servers. The simulator plays the server."""

import json
import socket
import sys

import pytest

from rolloutd.errors import SetupError
from rolloutd.inference.engines.gpus import showing_only, visible_gpus
from rolloutd.inference.engines.ports import hold_port
from rolloutd.inference.engines.selection import select_engines
from tests.support.cluster import task
from tests.support.loop import until
from tests.support.processes import descendants

SIMULATE = [sys.executable, "-m", "rolloutd", "simulate"]


def servers():
    return descendants(lambda one: one.cmdline()[: len(SIMULATE)] == SIMULATE)


def failure_of(cluster, *tasks, **settings):
    cluster.start(*tasks, workers=0)
    service = cluster.start_inference(**settings)
    until(service.task.done, 120)
    with pytest.raises(SetupError) as raised:
        cluster.services.pop().stop()
    return str(raised.value)


@pytest.mark.slow
def test_one_server_runs_on_each_gpu_group_and_is_restarted_when_it_dies(cluster, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    cluster.start(workers=0)
    service = cluster.start_inference(
        sglang_command=SIMULATE,
        sglang_args=["--median-tokens", 10, "--speedup", 30],
        tensor_parallel_size=2,
        admin_api_key=None,
    )
    cluster.until_ready(2, timeout=90)
    first, second = sorted(servers(), key=lambda server: server.environ()["CUDA_VISIBLE_DEVICES"])
    assert [s.environ()["CUDA_VISIBLE_DEVICES"] for s in (first, second)] == ["4,5", "6,7"]
    assert "--tp-size 2 --incremental-streaming-output --median-tokens 10" in " ".join(
        first.cmdline()
    )
    assert first.environ()["SGLANG_ADMIN_API_KEY"] not in " ".join(first.cmdline())
    cluster.step(1)

    first.kill()
    cluster.until_ready(1)
    with pytest.warns(UserWarning, match="lacks weights 2"):
        cluster.step(2)
    cluster.until_ready(2, timeout=90)

    cluster.check_tokens(cluster.batch(3, size=16))
    assert len(servers()) == 2
    service.stop()
    assert servers() == []


def test_a_server_that_dies_at_its_first_start_gives_its_last_words(cluster):
    dies = [sys.executable, "-c", "raise SystemExit('CUDA out of memory')"]

    message = failure_of(cluster, engine="sglang", sglang_command=dies)

    assert "exited with status 1: CUDA out of memory" in message


def test_a_server_that_never_gets_ready_is_stopped(cluster):
    hangs = [sys.executable, "-c", "import time; time.sleep(1000)"]

    message = failure_of(cluster, engine="sglang", sglang_command=hangs, startup_timeout_s=0.3)

    assert "not ready after 0.3 s" in message


def test_a_log_that_cannot_be_written_is_the_error_that_ends_the_service(cluster):
    logs = cluster.folder / ".rolloutd" / "logs"
    logs.parent.mkdir()
    logs.touch()  # A file in the folder's place stops root too.

    message = failure_of(cluster, engine="sglang", sglang_command=SIMULATE)

    assert message.startswith(f"cannot write the log {logs}/sglang-")
    assert "\n" not in message


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"])
def test_gpus_that_do_not_divide_into_groups_are_refused(cluster, monkeypatch, variable):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv(variable, "0,1,2")

    message = failure_of(cluster, sglang_command=SIMULATE, tensor_parallel_size=2)

    assert "does not divide the 3 visible GPUs" in message


def test_more_stop_strings_than_the_engine_takes_are_refused_at_start_up(cluster):
    cluster.configure(task(sampling={"stop": [f"<{n}>" for n in range(33)]}))
    config = cluster.config(inference={"urls": [cluster.add_simulator().url]})

    with pytest.raises(SetupError, match=r"33 strings.* at most 32"):
        select_engines(config, cluster.model)


def test_a_missing_extra_gives_the_command_that_installs_it(cluster):
    assert "pip install '.[sglang]'" in failure_of(cluster, engine="sglang")


def test_gpus_are_listed_by_nvidia_smi_unless_the_user_chose(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf '0\\n1\\n'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert visible_gpus() == ["0", "1"]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert visible_gpus() == []


def test_amd_gpus_are_listed_by_rocminfo_and_chosen_by_its_variable(tmp_path, monkeypatch):
    agents = "".join(f"  Device Type:             {kind}\\n" for kind in ("CPU", "GPU", "GPU"))
    (tmp_path / "rocminfo").write_text(f"#!/bin/sh\nprintf '{agents}'\n")
    (tmp_path / "rocminfo").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert visible_gpus() == ["0", "1"]

    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2,3")
    assert visible_gpus() == ["2", "3"]
    assert showing_only(["3"]) == {"HIP_VISIBLE_DEVICES": "3", "CUDA_VISIBLE_DEVICES": "3"}


def launches(cluster, count, **settings):
    """The arguments and variables of each server, from a command that only writes them down."""
    script = (
        "import json, os, pathlib, sys, time\n"
        f"path = pathlib.Path({str(cluster.folder)!r}, str(os.getpid()))\n"
        "path.write_text(json.dumps([sys.argv, dict(os.environ)]))\n"
        "path.rename(f'{path}.launch')\n"
        "time.sleep(60)"
    )
    cluster.start(workers=0)
    cluster.start_inference(sglang_command=[sys.executable, "-c", script], **settings)
    until(lambda: len(list(cluster.folder.glob("*.launch"))) == count, 60)
    return [json.loads(path.read_text()) for path in cluster.folder.glob("*.launch")]


@pytest.mark.parametrize(
    ("flags", "gpus", "ports"),
    [
        (["--pp-size", 2], ["0,1,2,3", "4,5,6,7"], 4),
        (["--dp=2"], ["0,1,2,3", "4,5,6,7"], 2),  # Replicas choose their own NCCL ports.
        (["--tp-size", 4, "--dp-size", 4, "--enable-dp-attention"], ["0,1,2,3", "4,5,6,7"], 4),
    ],
)
def test_a_server_gets_the_gpus_that_its_flags_need_and_ports_of_its_own(
    cluster, monkeypatch, flags, gpus, ports
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")

    found = launches(cluster, 2, tensor_parallel_size=2, sglang_args=flags)

    assert sorted(env["CUDA_VISIBLE_DEVICES"] for _, env in found) == gpus
    given = {words[i + 1] for words, _ in found for i, w in enumerate(words) if w.endswith("-port")}
    assert len(given) == ports


def test_servers_that_cannot_share_the_nccl_port_of_their_flags_get_their_own(cluster, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")

    found = launches(cluster, 2, sglang_args=["--nccl-port", 25000])

    assert [words[-2] for words, _ in found] == ["--nccl-port"] * 2
    assert len({"25000", *(words[-1] for words, _ in found)}) == 3


HEAD_NODE = ["--nnodes", "2", "--node-rank", "0", "--dist-init-addr", "127.0.0.1:25000"]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("variable", "size", "flags", "gpus"),
    [
        ("CUDA", 4, ["--tp-size", "8", *HEAD_NODE], ["0,1,2,3"]),
        ("CUDA", 4, ["--pp-size", "2", *HEAD_NODE], ["0,1,2,3"]),
        ("CUDA", 8, HEAD_NODE, ["0,1,2,3"]),
        ("CUDA", 4, ["--tp-size", "8", "--config", "nodes.yaml"], ["0,1,2,3"]),
        ("CUDA", 4, ["--tp-size", "1", "--pp-size", "3"], ["0,1,2,3"]),
        ("CUDA", 2, ["--tp-size", "1", "--base-gpu-id", "1"], ["0,1", "2,3"]),
        ("HIP", 1, ["--dp-size", "2"], ["0,1", "2,3"]),
    ],
)
def test_flags_are_passed_on_to_a_server_that_spans_nodes_or_leaves_gpus_unused(
    cluster, monkeypatch, variable, size, flags, gpus
):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv(f"{variable}_VISIBLE_DEVICES", "0,1,2,3")
    monkeypatch.setenv("PATH", str(cluster.folder))  # It has no nvidia-smi.

    found = launches(cluster, len(gpus), tensor_parallel_size=size, sglang_args=flags)

    assert sorted(env["CUDA_VISIBLE_DEVICES"] for _, env in found) == gpus
    assert all(" ".join(flags) in " ".join(words) for words, _ in found)


def test_the_memory_saver_also_frees_cuda_graphs_and_keeps_a_draft_model(cluster):
    flags = ["--speculative-algorithm", "EAGLE"]

    [(words, env)] = launches(cluster, 1, engine="sglang", memory_saver=True, sglang_args=flags)

    assert env["SGLANG_MEMORY_SAVER_CUDA_GRAPH"] == "1"
    assert "--enable-draft-weights-cpu-backup" in words


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--port", 30000], "name it in inference.urls"),
        (["--pp-size", "two"], "invalid int value"),
        (["--pp-size", 3], "3 GPUs with the stages and replicas"),
    ],
)
def test_flags_that_cannot_work_are_refused(cluster, monkeypatch, flags, words):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")

    assert words in failure_of(cluster, sglang_command=SIMULATE, sglang_args=flags)


def test_a_held_port_is_free_for_its_server_and_for_no_other_service(monkeypatch):
    with hold_port() as holder:
        port = holder.getsockname()[1]
        monkeypatch.setattr("random.sample", lambda *_: [port])

        with pytest.raises(SetupError, match="no free port"):
            hold_port()
        with socket.create_server(("127.0.0.1", port)):
            socket.create_connection(("127.0.0.1", port), timeout=20).close()


@pytest.mark.slow
def test_a_first_start_on_a_taken_port_is_tried_again_on_another(cluster, monkeypatch):
    taken = []

    def hold_and_lose():
        holder = hold_port()
        if not taken:
            taken.append(socket.create_server(("127.0.0.1", holder.getsockname()[1])))
        return holder

    monkeypatch.setattr("rolloutd.inference.engines.launched.hold_port", hold_and_lose)
    cluster.start(workers=0)

    cluster.start_inference(engine="sglang", sglang_command=SIMULATE)

    cluster.until_ready(1, timeout=90)
    taken[0].close()


@pytest.mark.slow
def test_a_launched_server_serves_the_model_it_started_with_and_does_not_load_it_again(cluster):
    cluster.start(workers=0)
    never_ends_a_load = ["--load-s", 100_000, "--median-tokens", 10, "--speedup", 30]

    cluster.start_inference(engine="sglang", sglang_command=SIMULATE, sglang_args=never_ends_a_load)

    cluster.until_ready(1, timeout=90)
    cluster.check_tokens(cluster.batch(1))
