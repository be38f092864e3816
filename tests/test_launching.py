"""Launching and supervising SGLang servers. The simulator plays the server."""

import contextlib
import sys

import psutil
import pytest

from rolloutd.errors import SetupError
from rolloutd.inference.engines.selection import visible_gpus
from tests.support.loop import until

SIMULATE = [sys.executable, "-m", "rolloutd", "simulate"]


def servers():
    def is_server(child):
        with contextlib.suppress(psutil.NoSuchProcess):
            return child.cmdline()[: len(SIMULATE)] == SIMULATE

    return list(filter(is_server, psutil.Process().children(recursive=True)))


def failure_of(cluster, **settings):
    cluster.start(workers=0)
    service = cluster.start_inference(**settings)
    until(service.task.done)
    with pytest.raises(SetupError) as raised:
        cluster.services.pop().stop()
    return str(raised.value)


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


def test_gpus_that_do_not_divide_into_groups_are_refused(cluster, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")

    message = failure_of(cluster, sglang_command=SIMULATE, tensor_parallel_size=2)

    assert "does not divide the 3 visible GPUs" in message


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
