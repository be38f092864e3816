"""`rolloutd doctor`: each check passes on sound parts, and fails on the fault that it is for."""

import json
import socket
import subprocess
import sys
from urllib.request import Request, urlopen

import pytest

from rolloutd.doctor.checks import Doctor
from rolloutd.inference.engines.remote import Attached
from tests.support.cluster import ADMIN_KEY, free_port, task

ALWAYS = 10**9
CHECKS = [
    *("redis", "ports", "gpus", "start"),
    *("generation", "abort", "reload", "release", "broadcast"),
]


@pytest.fixture
def simulator(cluster):
    simulator = cluster.add_simulator(speedup=5, enable_memory_saver=True)
    cluster.configure(inference={"urls": [simulator.url], "abort_timeout_s": 1})
    return simulator


def examine(cluster, **changes):
    doctor = Doctor(cluster.config(**changes), cluster.model, lambda _: None)
    cluster.loop.run(doctor.run())
    last = "adapter" if cluster.config(**changes).inference.lora else "broadcast"
    assert [finding.check for finding in doctor.findings] == [*CHECKS[:-1], last]
    return {finding.check: finding for finding in doctor.findings}


def the_failure(findings):
    [failure] = [finding for finding in findings.values() if finding.result == "failed"]
    assert failure.remedy
    return failure


def command(cluster, *flags):
    words = [sys.executable, "-m", "rolloutd", "doctor", cluster.write_config(), *flags]
    return subprocess.run(words, capture_output=True, text=True, timeout=200)


@pytest.mark.slow
def test_sound_engines_pass_and_serve_a_run_afterwards(cluster, simulator):
    other = cluster.add_simulator(speedup=5)
    cluster.settings["inference"]["urls"].append(other.url)

    done = command(cluster)

    lines = [line.split()[:2] for line in done.stdout.splitlines()]
    assert lines == [["skipped" if name == "gpus" else "ok", name] for name in CHECKS], done
    assert done.returncode == 0
    cluster.start(workers=0)
    cluster.start_inference(simulator, other)
    cluster.until_ready(2)
    cluster.step(1)


@pytest.mark.parametrize(
    ("enabled", "words"), [(False, "not started with --enable-lora"), (True, "did not change")]
)
def test_a_server_that_takes_no_adapter_or_ignores_it_fails(cluster, enabled, words):
    simulator = cluster.add_simulator(speedup=5, enable_lora=enabled)
    simulator.faults(skip_tensors=True)
    cluster.configure(inference={"urls": [simulator.url], "lora": True})

    failure = the_failure(examine(cluster))

    assert (failure.check, words in failure.detail) == ("adapter", True)


def test_a_server_that_cannot_keep_a_tasks_masks_fails(cluster):
    simulator = cluster.add_simulator(sampling_mask_max_tokens=16)
    masked = task(sampling={"top_p": 0.9, "keep_mask": True})
    cluster.configure(masked, inference={"urls": [simulator.url]})

    failure = the_failure(examine(cluster))

    assert (failure.check, "keep_mask" in failure.detail) == ("start", True)


@pytest.mark.parametrize("lora", [False, True])
def test_the_transformers_engine_passes(cluster, lora):
    cluster.configure(inference={"engine": "transformers", "lora": lora})

    findings = examine(cluster)

    assert {name: f.detail for name, f in findings.items() if f.result != "ok"} == {}


@pytest.mark.parametrize(
    ("fault", "check", "words"),
    [
        ({"fail_requests": ALWAYS}, "generation", "answered 500"),
        ({"empty_requests": ALWAYS}, "generation", "no tokens"),
        ({"null_logprobs": True}, "generation", "null"),
        ({"logprob_error": -1}, "generation", "scoring pass by 1 a token"),
        ({"ignore_aborts": ALWAYS}, "abort", "after its abort"),
        ({"fail_updates": 1}, "reload", "simulated failure"),
        ({"spoil_updates": 1}, "reload", "most unlikely"),
        ({"fail_restores": 1}, "release", "out of memory"),
        ({"skip_tensors": True}, "broadcast", "did not change"),
    ],
)
def test_each_fault_of_an_engine_fails_its_check(cluster, simulator, fault, check, words):
    simulator.faults(**fault)

    failure = the_failure(examine(cluster))

    assert failure.check == check
    assert words in failure.detail
    assert str(simulator.port) in failure.detail


@pytest.mark.slow
def test_a_hung_reload_fails_within_its_time_limit(cluster, simulator):
    simulator.faults(hang_updates=True)

    failure = the_failure(examine(cluster, inference={"load_timeout_s": 5}))

    assert (failure.check, failure.detail) == ("reload", "it did not end within 5 s")


@pytest.mark.parametrize(
    ("options", "words"),
    [(["--maxmemory-policy", "allkeys-lru"], "noeviction"), ([], "appendonly off")],
)
def test_a_redis_that_could_lose_the_run_fails(cluster, simulator, start_redis, options, words):
    failure = the_failure(examine(cluster, redis_url=start_redis(*options)))

    assert (failure.check, words in failure.detail) == ("redis", True)


def test_a_port_that_is_taken_fails(cluster, simulator):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        failure = the_failure(examine(cluster, buffer={"http_port": taken.getsockname()[1]}))

    assert (failure.check, "buffer.http_port" in failure.detail) == ("ports", True)


def test_gpus_that_do_not_fit_the_servers_fail(cluster, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    cluster.configure(inference={"sglang_command": ["true"], "tensor_parallel_size": 2})

    findings = examine(cluster)

    assert the_failure(findings).check == "gpus"
    assert (findings["start"].result, findings["start"].detail) == ("skipped", "gpus failed")


@pytest.mark.parametrize("how", ["attached", "launched"])
def test_a_server_that_does_not_start_fails(cluster, how):
    absent = {"urls": [f"http://127.0.0.1:{free_port()}"], "startup_timeout_s": 0.5}
    dies = {"engine": "sglang", "sglang_command": [sys.executable, "-c", "exit('out of memory')"]}
    cluster.configure(inference=absent if how == "attached" else dies)

    failure = the_failure(examine(cluster))

    assert failure.check == "start"
    assert ("cannot reach" if how == "attached" else "out of memory") in failure.detail


@pytest.mark.parametrize("config", ["its own", "another"])
def test_the_engines_of_a_live_run_are_refused_and_left_alone(cluster, config, monkeypatch):
    monkeypatch.setattr(Attached, "reservation_lapse_s", 3.0)
    cluster.start()
    cluster.step(1)
    before = cluster.simulator.paths
    port = cluster.port if config == "its own" else free_port()
    elsewhere = {"buffer_address": f"127.0.0.1:{port}"}

    findings = examine(cluster, inference={"urls": [cluster.simulator.url]} | elsewhere)

    assert "live run" in the_failure(findings).detail
    assert cluster.simulator.paths == before
    cluster.step(2)


def test_the_reservation_of_a_dead_service_is_waited_out(cluster, simulator):
    session = {"session_id": "rolloutd-reservation-a", "capacity_of_str_len": 0, "timeout": 1.5}
    headers = {"Content-Type": "application/json"}
    opening = Request(f"{simulator.url}/open_session", json.dumps(session).encode(), headers)
    urlopen(opening, timeout=10).close()

    assert examine(cluster)["start"].result == "ok"


@pytest.mark.slow
def test_the_json_report_has_the_failure_and_no_secret(cluster, simulator):
    simulator.faults(fail_requests=ALWAYS)

    done = command(cluster, "--json")

    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"]) == (1, False)
    assert [c["check"] for c in report["checks"] if c["result"] == "failed"] == ["generation"]
    assert {"python", "torch"} <= report["versions"].keys()
    assert ADMIN_KEY not in done.stdout
