"""What can be checked of the compose file, the manifests and the wheel with no Docker engine."""

import contextlib
import itertools
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import redis
import yaml

import rolloutd
from rolloutd.config import load_config
from rolloutd.errors import SetupError
from tests.support.cluster import free_port, questions, write_rows
from tests.support.compose import ROOT, Service, build_wheel, dockerfile_stages, resolve, tool
from tests.support.endpoint import program
from tests.support.loop import until

pytestmark = pytest.mark.deploy

IMAGES = ("BASE", "REDIS", "SGLANG", "PROMETHEUS", "GRAFANA")
GPU = ("-f", "docker-compose.yml", "-f", "deploy/compose.gpu.yml")
SANDBOX = ("-f", "docker-compose.yml", "-f", "deploy/compose.sandbox.yml")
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

    assert "seccomp=unconfined" in after["inference"].pop("security_opt")
    assert after == before


def test_the_vllm_file_changes_only_the_engine_and_its_image():
    before = resolve(*GPU)["inference"]

    after = resolve(*GPU, "-f", "deploy/compose.vllm.yml", VLLM_IMAGE="mirror/vllm")["inference"]

    assert after.pop("image") != before.pop("image")
    before["build"]["args"]["ENGINE_IMAGE"] = "mirror/vllm"
    before["build"]["target"] = before["environment"]["ROLLOUTD_INFERENCE__ENGINE"] = "vllm"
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


def start(stack, service):
    """Returns when the service is healthy."""
    process = stack.enter_context(
        subprocess.Popen(service.command, env=os.environ | service.variables)
    )
    stack.callback(process.terminate)

    def is_healthy():
        assert process.poll() is None
        return subprocess.run(service.health_check, capture_output=True).returncode == 0

    until(is_healthy, timeout=300)


def mounts_of(service):
    """By target: the source, and whether the service may write to it."""
    return {m["target"]: (m["source"], not m.get("read_only")) for m in service["volumes"]}


def test_only_the_buffer_can_reach_redis():
    services = resolve("--profile", "monitoring")

    assert services["redis"].get("network_mode") == "none"
    sharing = {name for name, s in services.items() if ("socket", True) in mounts_of(s).values()}
    assert sharing == {"volumes", "redis", "buffer"}


@pytest.mark.parametrize(("variable", "limit"), [("", None), ("100mb", 100 << 20)])
def test_redis_has_a_limit_that_fits_the_machine(tmp_path, variable, limit):
    resolved = resolve(REDIS_MAXMEMORY=variable)["redis"]
    assert "--maxmemory " in " ".join(resolved["command"])
    service = Service(resolved, dict.fromkeys(["/data", "/socket"], str(tmp_path)))

    with contextlib.ExitStack() as stack:
        start(stack, service)
        with redis.Redis(unix_socket_path=str(tmp_path / "redis.sock")) as server:
            info = server.info()

    assert 0 < info["maxmemory"] <= info["total_system_memory"] / 4
    assert limit in (None, info["maxmemory"])
    assert (info["tcp_port"], info["aof_enabled"]) == (0, 1)


def test_the_buffer_writes_beside_the_config_and_only_where_files_outlast_it():
    services = resolve(**OWN)

    assert mounts_of(services["buffer"])["/config"] == ("/my/run", True)
    assert mounts_of(services["inference"])["/config"] == ("/my/run", False)
    assert services["buffer"]["read_only"]


def test_a_data_folder_is_mounted_at_its_own_path():
    services = resolve(DATA_DIR="/my/data")

    assert mounts_of(services["buffer"]).get("/my/data") == ("/my/data", True)
    assert mounts_of(services["inference"]).get("/my/data") == ("/my/data", False)


def test_the_variables_of_an_env_file_reach_both_services(tmp_path):
    lines = ["REWARD_KEY", "URL=http://grader", "ROLLOUTD_TOKEN=t", "PIP_INDEX_URL=http://a:b@c"]
    (tmp_path / ".env").write_text("\n".join(lines))
    file = shutil.copy(ROOT / "docker-compose.yml", tmp_path)

    services = resolve("-f", file, REWARD_KEY="from the shell")

    expected = {"REWARD_KEY": "from the shell", "URL": "http://grader", "ROLLOUTD_TOKEN": "t"}
    for name in "buffer", "inference":
        assert services[name]["environment"].items() >= (expected | {"PIP_INDEX_URL": ""}).items()


def test_idle_threads_leave_the_cores_to_other_replicas():
    assert resolve()["inference"]["environment"].get("OMP_WAIT_POLICY") == "PASSIVE"


@pytest.mark.parametrize("files", [(), GPU], ids=["cpu", "gpu"])
def test_the_users_packages_reach_each_build(files):
    packages = {"PIP_PACKAGES": "openai litellm[proxy]", "APT_PACKAGES": "git"}

    services = resolve(*files, **packages)

    for name in "buffer", "inference":
        assert services[name]["build"]["args"].items() >= packages.items()


@pytest.mark.parametrize("target", ["buffer", "cpu", "sglang", "vllm"])
def test_an_image_has_its_torch_below_the_users_packages_and_knows_no_index(target):
    stages, layers = dockerfile_stages(), ""
    while target in stages:
        layers, target = stages[target] + layers, stages[target].split()[1]

    order = ["-packages /opt/rolloutd", "=bubblewrap", "ARG APT_PACKAGES", "-wheels /wheel"]
    assert re.search(".*".join(order), layers, re.S)
    assert "INDEX" not in layers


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
    (tmp_path / "state" / "link").symlink_to(tmp_path / "socket")  # As an agent may leave one.

    subprocess.run(["sh", "-c", script], env=os.environ | service["environment"], check=True)

    owners = {str(p.relative_to(tmp_path)): p.lstat().st_uid for p in tmp_path.rglob("*")}
    weights = {"weights": 0, "weights/file": 0} if weights_in_use else {"weights": 1234}
    volumes = [f"{name}{file}" for name in ("models", "state", "cache") for file in ("", "/file")]
    untouched = {"socket": 0, "socket/file": 0}
    assert owners == dict.fromkeys([*volumes, "state/link"], 1234) | weights | untouched
    assert (tmp_path / "socket").stat().st_mode & 0o7777 == 0o1777


def test_the_demo_trains_against_the_compose_files_own_commands_and_environment(tmp_path):
    resolved = resolve(ROLLOUTD_TOKEN="secret")
    ports = {port: str(free_port()) for port in ("50051", "8000", "8001")}
    places = {"/config": resolved["buffer"]["volumes"][0]["source"]}
    places |= dict.fromkeys(["/state", "/data", "/socket", "/cache"], str(tmp_path))
    hosts = {"0.0.0.0": "127.0.0.1", "buffer:": "127.0.0.1:"}
    demo = [sys.executable, "-m", "rolloutd", "demo", "--address", f"127.0.0.1:{ports['50051']}"]

    with contextlib.ExitStack() as stack:
        for name in "redis", "buffer", "inference":
            start(stack, Service(resolved[name], ports | places | hosts))

        env = os.environ | {"ROLLOUTD_TOKEN": "secret"}
        subprocess.run([*demo, "--steps", "1"], cwd=tmp_path, env=env, check=True)

        with rolloutd.Client(demo[-1], "secret") as buffer:
            assert buffer.status().weights_paths == [
                str(tmp_path / "weights" / "demo" / "update-1")
            ]


def test_a_program_under_the_sandbox_file_finds_neither_the_token_nor_the_buffer(
    tmp_path, model_dir
):
    resolved = resolve(*SANDBOX, ROLLOUTD_TOKEN="secret")
    ports = {port: str(free_port()) for port in ("50051", "8000", "8001")}
    places = dict.fromkeys(["/config", "/state", "/data", "/socket", "/cache"], str(tmp_path))
    places["/state"] = str(tmp_path / "state")
    hosts = {"0.0.0.0": "127.0.0.1", "buffer:": "127.0.0.1:"}
    body = f"""
    import socket
    chat("Hi", max_tokens=2)
    variables = subprocess.getoutput("cat /proc/[0-9]*/environ")
    reached = socket.socket().connect_ex(("127.0.0.1", {ports["8000"]})) == 0
    record(reward=1, found=["OPENAI" in variables, "ROLLOUTD_TOKEN" in variables, reached])
    """
    dataset = write_rows(tmp_path / "rows.jsonl", questions(2)).name
    task = {"dataset": dataset, "group_size": 1, "agent": program(tmp_path, body), "judge": "agent"}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump({"model": str(model_dir), "tasks": [task]}))

    with contextlib.ExitStack() as stack:
        for name in "redis", "buffer", "inference":
            start(stack, Service(resolved[name], ports | places | hosts))
        with rolloutd.Client(f"127.0.0.1:{ports['50051']}", "secret") as buffer:
            (group,) = buffer.produce_batch(batch_size=1, train_step=1).groups

    assert group.rollouts[0].metadata["found"] == [True, False, False]


def render(folder="deploy/kubernetes"):
    """The objects by kind. Those of the proxy are under "leader KIND"."""
    found = yaml.safe_load_all(tool("kubectl", "kustomize", folder))
    return {"leader " * ("leader" in o["metadata"]["name"]) + o["kind"]: o for o in found}


def config_in_pod(workload, redis_url):
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    variables = {"ROLLOUTD_REDIS_URL": redis_url} | {
        v["name"]: v["value"] for v in container["env"]
    }
    return load_config(ROOT / "deploy" / "kubernetes" / "run.yaml", variables)


def test_buffers_need_an_outside_redis_and_inference_pods_do_not_get_its_password():
    by_kind = render()

    with pytest.raises(SetupError, match="ROLLOUTD_REDIS_URL is not set"):
        config_in_pod(by_kind["StatefulSet"], "")
    assert config_in_pod(by_kind["Deployment"], "redis://:secret@redis").redis_url is None


@pytest.mark.parametrize("kind", ["StatefulSet", "Deployment", "leader Deployment"])
def test_the_pods_meet_the_restricted_security_level(kind):
    pod = render()[kind]["spec"]["template"]["spec"]

    assert pod["securityContext"].get("seccompProfile") == {"type": "RuntimeDefault"}
    assert pod["securityContext"]["runAsNonRoot"]
    assert [container["securityContext"] for container in pod["containers"]] == [
        {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    ]


def test_the_sandbox_overlay_unmasks_proc_in_a_user_namespace_and_changes_nothing_else():
    after = render("deploy/kubernetes-sandbox")

    pod = after["Deployment"]["spec"]["template"]["spec"]
    context, unconfined = pod["containers"][0]["securityContext"], {"type": "Unconfined"}
    assert (pod.pop("hostUsers"), context.pop("procMount")) == (False, "Unmasked")
    assert context.pop("seccompProfile") == context.pop("appArmorProfile") == unconfined
    assert after == render()


def test_the_manifests_render_and_agree_with_their_config():
    by_kind = render()

    buffers = by_kind["StatefulSet"]
    config = config_in_pod(buffers, "redis://redis")
    service, name = by_kind["Service"]["spec"], by_kind["Service"]["metadata"]["name"]
    assert (config.inference.buffer_address, service["clusterIP"]) == (f"{name}:50051", "None")
    assert service["selector"] == buffers["spec"]["template"]["metadata"]["labels"]
    assert buffers["spec"]["replicas"] == 2
    proxy = by_kind["leader Deployment"]["spec"]["template"]["spec"]
    assert proxy["containers"][0]["env"][1]["value"].startswith(f"{name}.")
    assert (
        proxy["volumes"][0]["configMap"]["name"] == by_kind["leader ConfigMap"]["metadata"]["name"]
    )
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
    return build_wheel(tmp_path_factory.mktemp("dist"))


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
