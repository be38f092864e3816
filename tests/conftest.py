import asyncio
import os
import subprocess

import pytest
import redis

from rolloutd.buffer.store.embedded import server_program
from rolloutd.model_files import load_model_files
from tests.support.loop import Loop, Proxy, until

pytest.register_assert_rewrite("tests.support.audit", "tests.support.cluster")

from tests.support.cluster import Cluster, free_port  # noqa: E402
from tests.support.models import write_model  # noqa: E402


@pytest.fixture(autouse=True)
def _no_overrides(monkeypatch):
    for name in [name for name in os.environ if name.startswith("ROLLOUTD_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def start_redis(tmp_path_factory):
    program, servers = asyncio.run(server_program()), []

    def start(*options):
        port = free_port()
        command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", *options]
        folder = tmp_path_factory.mktemp("redis")
        servers.append(subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL))

        def answers():
            try:
                with redis.Redis("127.0.0.1", port, retry=None) as client:
                    return client.ping()
            except redis.ConnectionError:
                return False

        until(answers)
        return f"redis://127.0.0.1:{port}"

    yield start
    for server in servers:
        server.kill()
        server.wait()


@pytest.fixture(scope="session")
def redis_url(start_redis):
    return start_redis()


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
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
    cluster = Cluster(loop, tmp_path, redis_url, model_dir, model)
    yield cluster
    cluster.close()


@pytest.fixture
def proxy(cluster):
    proxy = Proxy(cluster.port)
    port, serving = cluster.loop.enter(proxy.serve())
    proxy.address = f"127.0.0.1:{port}"
    yield proxy
    serving.stop()
