"""What can be checked of the compose file, the manifests and the wheel with no Docker engine."""

import contextlib
import itertools
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

import rolloutd
from rolloutd.config import load_config
from tests.support.cluster import free_port
from tests.support.compose import ROOT, Service, resolve, tool
from tests.support.loop import until

pytestmark = pytest.mark.deploy

IMAGES = ("BASE", "REDIS", "SGLANG", "PROMETHEUS", "GRAFANA")
GPU = ("-f", "docker-compose.yml", "-f", "deploy/compose.gpu.yml")
OWN = {
    "CONFIG_DIR": "/my/run",
    "CONFIG_FILE": "mine.yaml",
    "WEIGHTS_DIR": "/my/w",
    "ROLLOUTD_TOKEN": "t",
}


@pytest.mark.parametrize(
    ("gpu", "monitoring", "own"), list(itertools.product([False, True], repeat=3))
)
def test_every_compose_combination_resolves(gpu, monitoring, own):
    words = [*GPU * gpu, *("--profile", "monitoring") * monitoring]

    services = resolve(*words, **OWN if own else {})

    assert services.keys() == {
        "volumes",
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


@pytest.mark.parametrize("gpu", [False, True])
def test_the_sandbox_file_changes_only_the_inference_service(gpu):
    files = GPU if gpu else ("-f", "docker-compose.yml")

    before, after = resolve(*files), resolve(*files, "-f", "deploy/compose.sandbox.yml")

    assert after["inference"]["build"]["args"].pop("APT_PACKAGES") == "bubblewrap"
    assert "seccomp=unconfined" in after["inference"].pop("security_opt")
    assert after == before


def test_every_image_and_package_index_can_be_a_private_one():
    images = {f"{name}_IMAGE": f"mirror/{name.lower()}" for name in IMAGES}
    indexes = {"PIP_INDEX_URL": "https://mirror/pypi", "TORCH_INDEX": "https://mirror/torch"}

    cpu, gpu = (
        resolve(*files, "--profile", "monitoring", **images, **indexes) for files in ((), GPU)
    )

    pulled = {s["image"] for s in gpu.values() if "build" not in s}
    assert pulled == set(images.values()) - {"mirror/sglang"}
    assert gpu["inference"]["build"]["args"]["SGLANG_IMAGE"] == "mirror/sglang"
    for service in cpu["buffer"], cpu["inference"], gpu["inference"]:
        assert service["build"]["args"].items() >= (indexes | {"BASE": "mirror/base"}).items()
    assert gpu["inference"]["image"] != cpu["inference"].get("image", "rolloutd-inference")


def test_the_classic_builder_reaches_the_buffer_image_before_any_torch():
    dockerfile = (ROOT / "deploy" / "Dockerfile").read_text()

    _, *stages = re.split(r"^FROM .* AS (?=\S+$)", dockerfile, flags=re.M)

    built = stages[: [stage.split()[0] for stage in stages].index("buffer") + 1]
    assert "install-torch" not in "".join(built)
    assert "install-torch" in "".join(stages)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give files away")
@pytest.mark.parametrize("weights_in_use", [False, True])
def test_the_volumes_pass_to_a_new_user_and_the_hosts_files_do_not(tmp_path, weights_in_use):
    service = resolve(RUN_AS="1234:1235")["volumes"]
    script = service["command"][-1].replace("$$", "$")
    for mount in service["volumes"]:
        (folder := tmp_path / mount["target"][1:]).mkdir()
        script = script.replace(f" {mount['target']} ", f" {folder} ")
        if mount["type"] == "volume" or weights_in_use:
            (folder / "file").touch()

    subprocess.run(["sh", "-c", script], env=os.environ | service["environment"], check=True)

    owners = {str(p.relative_to(tmp_path)): p.stat().st_uid for p in tmp_path.rglob("*")}
    weights = {"weights": 0, "weights/file": 0} if weights_in_use else {"weights": 1234}
    volumes = [f"{name}{file}" for name in ("models", "state", "cache") for file in ("", "/file")]
    assert owners == dict.fromkeys(volumes, 1234) | weights


def test_the_demo_trains_against_the_compose_files_own_commands_and_environment(tmp_path):
    resolved = resolve(ROLLOUTD_TOKEN="secret")
    ports = {port: str(free_port()) for port in ("6379", "50051", "8000", "8001")}
    places = {"/config": resolved["buffer"]["volumes"][0]["source"]}
    places |= {"/state": str(tmp_path), "/data": str(tmp_path)}
    hosts = {"0.0.0.0": "127.0.0.1", "//redis:": "//127.0.0.1:", "buffer:": "127.0.0.1:"}
    redis, *own = (
        Service(resolved[name], ports | places | hosts) for name in ("redis", "buffer", "inference")
    )
    demo = [sys.executable, "-m", "rolloutd", "demo", "--address", f"127.0.0.1:{ports['50051']}"]

    def start(service, *more):
        command, env = [*service.command, *more], os.environ | service.variables
        stack.callback(stack.enter_context(subprocess.Popen(command, env=env)).terminate)

    def is_healthy(service):
        return subprocess.run(service.health_check, capture_output=True).returncode == 0

    with contextlib.ExitStack() as stack:
        start(redis, "--bind", "127.0.0.1", "--port", ports["6379"])
        for service in own:
            start(service)
            until(lambda service=service: is_healthy(service), timeout=300)

        env = os.environ | {"ROLLOUTD_TOKEN": "secret"}
        subprocess.run([*demo, "--steps", "1"], cwd=tmp_path, env=env, check=True)

        with rolloutd.Client(demo[-1], "secret") as buffer:
            assert buffer.status().weights_paths == [str(tmp_path / "weights" / "demo" / "step-1")]


def test_the_manifests_render_and_agree_with_their_config(tmp_path):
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
