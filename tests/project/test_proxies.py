"""A shell's http_proxy is for the internet. No call between our own parts goes through it."""

import os
import subprocess
import sys

import pytest

from tests.inference.engines.test_launching import SIMULATE, servers
from tests.support.web_proxy import WebProxy

CALLS_ITSELF = "import urllib.request as u, sys; sys.exit(not u.proxy_bypass('127.0.0.1'))"


@pytest.fixture
def web_proxy(monkeypatch):
    with WebProxy("127.0.0.1") as proxy:
        for name, value in proxy.variables.items():
            monkeypatch.setenv(name, value)
        yield proxy


def test_the_client_the_link_the_engines_and_the_commands_pass_it_by(web_proxy, cluster):
    cluster.start()

    cluster.step(1)
    status = [sys.executable, "-m", "rolloutd", "status", "--address", cluster.address]
    subprocess.run(status, check=True, timeout=60, stdout=subprocess.DEVNULL)

    assert web_proxy.requests == []
    stock = f"import grpc; grpc.insecure_channel('{cluster.address}').unary_unary('/a/b')(b'')"
    subprocess.run([sys.executable, "-c", stock], timeout=60, stderr=subprocess.DEVNULL)
    assert web_proxy.requests, "a stock client does go there, so the proxy was in force"


@pytest.mark.slow
def test_a_launched_server_calls_itself_directly_and_downloads_through_it(web_proxy, cluster):
    cluster.start(workers=0)
    cluster.start_inference(engine="sglang", sglang_command=SIMULATE)
    cluster.until_ready(1, timeout=90)

    env = servers()[0].environ()

    assert subprocess.run([sys.executable, "-c", CALLS_ITSELF], env=env).returncode == 0
    assert subprocess.run([sys.executable, "-c", CALLS_ITSELF]).returncode == 1
    assert env["https_proxy"] == os.environ["https_proxy"]
    assert env["no_proxy"].startswith(os.environ["no_proxy"])
