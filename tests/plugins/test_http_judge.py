"""The `http` judge behind a proxy. The proxy and the reward server are mocks on loopback."""

import os
import socket

import pytest
from aiohttp import test_utils, web

from rolloutd.plugins.judges.results import BadResult
from tests.plugins.test_judges import named, score
from tests.support.cluster import rollouts_of, task


@pytest.fixture
def serve(loop, monkeypatch):
    """Starts a server that answers everything with one reward. Every name leads to loopback."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    resolve, servings = socket.getaddrinfo, []
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: resolve("127.0.0.1", *a, **k))

    def serve(reward, status=200):
        async def answer(request):
            seen.append(request)
            return web.json_response(reward, status=status)

        app, seen = web.Application(), []
        app.router.add_post("/", answer)
        server, serving = loop.enter(loop.call(lambda: test_utils.TestServer(app)))
        servings.append(serving)
        return server.port, seen

    yield serve
    for serving in servings:
        serving.stop()


@pytest.mark.parametrize(
    ("host", "no_proxy", "is_proxied"),
    [
        ("rewards.test", "", True),
        ("rewards.test", "other.test", True),
        ("rewards.test", "other.test,.test", False),
        ("127.0.0.1", "", False),
        ("localhost", "", False),
    ],
)
def test_only_an_outside_server_is_reached_through_the_proxy(
    serve, monkeypatch, host, no_proxy, is_proxied
):
    (port, direct), (proxy_port, proxied) = serve(1), serve(2)
    monkeypatch.setenv("http_proxy", f"127.0.0.1:{proxy_port}")
    monkeypatch.setenv("no_proxy", no_proxy)
    judge = named("http", url=f"http://{host}:{port}/", headers={"Authorization": "Bearer k"})

    assert score(judge).reward == (2 if is_proxied else 1)
    (request,) = direct + proxied
    assert (request.headers["Host"], request.headers["Authorization"]) == (
        f"{host}:{port}",
        "Bearer k",
    )


def test_a_refusal_names_the_proxy_without_its_password(serve, monkeypatch):
    port, seen = serve(None, status=407)
    monkeypatch.setenv("http_proxy", f"http://me:s3cret@127.0.0.1:{port}")

    with pytest.raises(BadResult, match=f"407 .* through the proxy .*:{port}") as refusal:
        score(named("http", url="http://rewards.test/"))

    assert "s3cret" not in str(refusal.value)
    assert seen[0].headers["Proxy-Authorization"] == "Basic bWU6czNjcmV0"


@pytest.mark.parametrize("in_a_process", [False, True])
def test_a_running_service_asks_through_the_proxy(cluster, serve, monkeypatch, in_a_process):
    (port, direct), (proxy_port, _) = serve(1), serve(2)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy_port}")
    monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")
    judge = named("http", url=f"http://0.0.0.0:{port}/")  # No loopback address, yet this host.
    cluster.start(
        task(judge=named("weighted", parts={"a": {"judge": judge}}) if in_a_process else judge)
    )

    assert ([rollout.reward for rollout in rollouts_of(cluster.batch(1))], direct) == ([2] * 4, [])
