"""What can be checked of the compose file, the manifests and the wheel with no Docker engine."""

import asyncio
import contextlib
import itertools
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import rattler
import yaml

import rolloutd
from rolloutd.buffer.store.embedded import server_program
from rolloutd.config import load_config
from tests.support.cluster import free_port
from tests.support.loop import until

pytestmark = pytest.mark.deploy

ROOT = Path(__file__).parents[1]
GPU = ("-f", "docker-compose.yml", "-f", "deploy/compose.gpu.yml")
OWN = {
    "CONFIG_DIR": "/my/run",
    "CONFIG_FILE": "mine.yaml",
    "WEIGHTS_DIR": "/my/w",
    "ROLLOUTD_TOKEN": "t",
}


@pytest.fixture(scope="module")
def tool():
    """Runs one of conda-forge's programs in the repository, and gives its output."""
    prefix = ROOT / ".cache" / "tools"

    async def fetch():
        specs, machine = ["docker-compose", "kubernetes-client"], rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
        await rattler.install(records, target_prefix=prefix, show_progress=False)

    if not (prefix / "bin" / "kubectl").exists():
        asyncio.run(fetch())

    def run(name, *words, **variables):
        env = {"PATH": os.environ["PATH"], "PWD": str(ROOT), "HOME": str(prefix)} | variables
        return subprocess.check_output(
            [prefix / "bin" / name, *words], cwd=ROOT, env=env, text=True
        )

    return run


def resolve(tool, *words, **variables):
    return json.loads(tool("docker-compose", *words, "config", "--format", "json", **variables))


@pytest.mark.parametrize(
    ("gpu", "monitoring", "own"), list(itertools.product([False, True], repeat=3))
)
def test_every_compose_combination_resolves(tool, gpu, monitoring, own):
    words = [*GPU * gpu, *("--profile", "monitoring") * monitoring]

    services = resolve(tool, *words, **OWN if own else {})["services"]

    assert services.keys() == {
        "redis",
        "buffer",
        "inference",
        *["prometheus", "grafana"] * monitoring,
    }
    assert {port["host_ip"] for s in services.values() for port in s.get("ports", [])} == {
        "127.0.0.1"
    }
    inference = services["inference"]
    assert not {"ports", "container_name"} & (inference.keys() | services["redis"].keys())
    assert (inference["build"]["target"], "shm_size" in inference) == (
        ("sglang", True) if gpu else ("cpu", False)
    )
    assert f" AS {inference['build']['target']}\n" in (ROOT / "deploy" / "Dockerfile").read_text()
    mounts = {mount["target"]: mount["source"] for mount in inference["volumes"]}
    weights = "/my/w" if own else str(ROOT / "weights")
    assert (mounts[weights], inference["environment"]["ROLLOUTD_TOKEN"]) == (weights, "t" * own)
    bound = [m["source"] for s in services.values() for m in s["volumes"] if m["type"] == "bind"]
    assert own or all(Path(source).exists() for source in bound)


def test_the_compose_files_own_commands_and_environment_give_a_batch(tool, tmp_path):
    services = resolve(tool, ROLLOUTD_TOKEN="secret")["services"]
    ports = {port: str(free_port()) for port in ("6379", "50051", "8000", "8001")}
    places = {"/config": services["buffer"]["volumes"][0]["source"], "/state": str(tmp_path)}
    hosts = {"0.0.0.0": "127.0.0.1", "//redis:": "//127.0.0.1:", "buffer:": "127.0.0.1:"}
    here = ports | places | hosts

    def local(text):
        return re.sub("|".join(map(re.escape, here)), lambda found: here[found[0]], text)

    def start(command, service):
        env = os.environ | {
            key: local(value) for key, value in service.get("environment", {}).items()
        }
        process = stack.enter_context(subprocess.Popen(command, env=env, cwd=tmp_path))
        stack.callback(process.terminate)

    def is_healthy(name):
        check = [sys.executable, *map(local, services[name]["healthcheck"]["test"][2:])]
        return subprocess.run(check, capture_output=True).returncode == 0

    with contextlib.ExitStack() as stack:
        redis = [asyncio.run(server_program()), *services["redis"]["command"][1:]]
        start([*redis, "--bind", "127.0.0.1", "--port", ports["6379"]], services["redis"])
        for name in "buffer", "inference":
            start(
                [sys.executable, "-m", "rolloutd", *map(local, services[name]["command"])],
                services[name],
            )
            until(lambda name=name: is_healthy(name), timeout=300)

        with rolloutd.Client(f"127.0.0.1:{ports['50051']}", "secret") as buffer:
            batch = buffer.produce_batch(batch_size=2, train_step=1)

    assert (batch.stats.task_batch_sizes, batch.stats.raw_rewards_count) == ({"sums": 2}, 16)


def test_the_manifests_render_and_agree_with_their_config(tool, tmp_path):
    rendered = list(yaml.safe_load_all(tool("kubectl", "kustomize", "deploy/kubernetes")))

    by_kind = {item["kind"]: item for item in rendered}
    (tmp_path / "run.yaml").write_text(by_kind["ConfigMap"]["data"]["run.yaml"])
    config, buffers = load_config(tmp_path / "run.yaml", {}), by_kind["StatefulSet"]
    service, name = by_kind["Service"]["metadata"]["name"], buffers["metadata"]["name"]
    expected = [f"{name}-{n}.{service}:50051" for n in range(buffers["spec"]["replicas"])]
    assert (config.inference.buffer_address.split(","), len(expected)) == (expected, 2)
    for workload, port in (
        (buffers, config.buffer.http_port),
        (by_kind["Deployment"], config.inference.http_port),
    ):
        (container,) = workload["spec"]["template"]["spec"]["containers"]
        assert {"name": "http", "containerPort": port} in container["ports"]
        assert container["envFrom"] == [
            {"secretRef": {"name": by_kind["Secret"]["metadata"]["name"]}}
        ]


def test_the_alerts_and_the_grafana_dashboard_name_only_metrics_that_exist(cluster):
    cluster.start()
    cluster.batch(1)
    files = (ROOT / "deploy" / "monitoring").rglob("*.*")

    used = {name for file in files for name in re.findall(r"rolloutd_\w+", file.read_text())}

    offered = set(re.findall(r"# TYPE (\w+)", cluster.http("GET", "/metrics")[1]))
    assert len(used) > 10
    assert {name.removesuffix("_bucket") for name in used} <= offered


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=ROOT, check=True)
    return next(folder.iterdir())


def test_the_wheel_holds_every_file_of_the_package(wheel):
    files = (ROOT / "services").rglob("*")

    wanted = {
        str(f.relative_to(ROOT / "services")) for f in files if f.is_file() and f.suffix != ".pyc"
    }

    with zipfile.ZipFile(wheel) as archive:
        assert wanted - set(archive.namelist()) == set()


@pytest.mark.parametrize("protobuf", ["6.33.*", "7.*"])
def test_the_base_install_brings_only_the_client_and_it_works(cluster, wheel, tmp_path, protobuf):
    cluster.start()
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    python, env = tmp_path / "venv" / "bin" / "python", os.environ | {"PYTHONPATH": ""}
    subprocess.run(
        [python, "-m", "pip", "install", "-q", wheel, f"protobuf=={protobuf}"], env=env, check=True
    )
    program = (
        "import importlib.metadata as m, rolloutd\n"
        f"batch = rolloutd.Client('{cluster.address}').produce_batch(batch_size=2, train_step=1)\n"
        "print(len(batch.padded(advantages=None).rewards), *(d.name for d in m.distributions()))"
    )

    printed = subprocess.check_output(
        [python, "-c", program], cwd=tmp_path, env=env, text=True
    ).split()

    assert set(printed) - {"pip", "setuptools"} == {
        "4",
        "grpcio",
        "numpy",
        "protobuf",
        "rolloutd",
        "typing_extensions",
    }
