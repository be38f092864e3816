import asyncio
import gc
import itertools
import os
import subprocess
import sys
import urllib.request
from collections import defaultdict

import pytest
import redis
import trustme

from rolloutd import redaction
from rolloutd.buffer.store.embedded import server_program
from rolloutd.model.files import load_model_files
from rolloutd.system.forks import turn_off_grpcs_fork_handlers
from tests.support.loop import Loop, Proxy, until

pytest.register_assert_rewrite(
    "tests.support.adapters",
    "tests.support.audit",
    "tests.support.checked_run",
    "tests.support.played",
    "tests.support.trainer_view",
    "tests.support.cluster",
    "tests.support.updates",
)

# The services run in this process, beside torch's many objects, which each collection would visit.
gc.set_threshold(100_000, 10, 10)

# Some tests call with stock clients, which would take loopback to the shell's proxy.
if urllib.request.getproxies().keys() - {"no"}:
    os.environ["no_proxy"] = f"127.0.0.1,{urllib.request.getproxies().get('no', '')}"

turn_off_grpcs_fork_handlers()  # As the services do.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers would report each start to the Hub.

# Fixtures import `cluster` and `models` late: they need torch, and xdist's controller does not.


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Each worker imports every test. All of that stays, so no collection need ever visit it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", False)  # Rewriting the asserts takes seconds.
        gc.disable()
        try:
            return (yield)
        finally:
            gc.freeze()
            gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a sweep's cases, the first of every five is quick, and the others count as slow."""
    places = defaultdict(itertools.count)
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if "sweep" in marks and "sandboxes" not in marks and next(places[item.function]) % 5:
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def _no_overrides(monkeypatch):
    for name in [name for name in os.environ if name.startswith("ROLLOUTD_")]:
        monkeypatch.delenv(name)
    redaction.forget()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture(scope="session")
def start_redis(tmp_path_factory):
    from tests.support.cluster import free_port

    program, servers = asyncio.run(server_program()), {}

    def start(*options, first=(), port=None):
        """Gives the URL. `start.servers[url]` is the process. `first` goes before all options."""
        port = port or free_port()
        command = [program, *first, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
        folder, url = tmp_path_factory.mktemp("redis"), f"redis://127.0.0.1:{port}"
        servers[url] = subprocess.Popen([*command, *options], cwd=folder, stdout=subprocess.DEVNULL)

        def answers():
            try:
                with redis.Redis("127.0.0.1", port, retry=None) as client:
                    return client.ping()
            except redis.AuthenticationError:
                return True
            except redis.ConnectionError:
                return False

        until(answers)
        return url

    start.servers = servers
    yield start
    for server in servers.values():
        server.kill()
        server.wait()


@pytest.fixture(scope="session")
def redis_url(start_redis):
    return start_redis("--appendonly", "yes", "--appendfsync", "no")


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    from tests.support.models import write_model

    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def model(model_dir):
    return load_model_files(str(model_dir))


@pytest.fixture(scope="session")
def loop():
    loop = Loop()
    yield loop
    loop.close()


@pytest.fixture
def cluster(loop, tmp_path, redis_url, model_dir, model):
    from tests.support.audit import forget
    from tests.support.cluster import Cluster

    cluster = Cluster(loop, tmp_path, redis_url, model_dir, model)
    yield cluster
    cluster.close()
    forget(redis_url, cluster.run)


@pytest.fixture
def proxy(cluster):
    proxy = Proxy(cluster.port)
    port, serving = cluster.loop.enter(proxy.serve())
    proxy.address = f"127.0.0.1:{port}"
    yield proxy
    serving.stop()


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """The config's `tls`, for 127.0.0.1."""
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    blobs = {
        "ca": authority.cert_pem,
        "cert": issued.cert_chain_pems[0],
        "key": issued.private_key_pem,
    }
    for name, blob in blobs.items():
        blob.write_to_path(folder / name)
    return {name: str(folder / name) for name in blobs}
