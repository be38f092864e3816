"""Where a sandbox may connect. Nothing here opens a connection or looks up a name."""

import pytest

from rolloutd.config import Config
from rolloutd.errors import SetupError
from rolloutd.sandbox.network import Network, rules
from rolloutd.sandbox.network.proxy import target_of
from rolloutd.sandbox.network.rules import plain
from rolloutd.sandbox.network.servers import Server, servers_of

BUFFER = Server("the run's buffer", "head", 8000)
JUDGE = Server("a judge's server", "grader.example", 443)
SERVERS = {BUFFER: {plain("10.0.0.1")}, JUDGE: {plain("10.0.0.9")}}


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    for name in "http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY":
        monkeypatch.delenv(name, raising=False)


def refusal(address, port=443, **more):
    own = {plain("10.0.0.5"), plain("fd00::5")}
    return rules.address_refusal(plain(address), port, own=own, servers=SERVERS, **more)


def config(task=None, **settings):
    return Config.model_validate({"model": "m", "tasks": [task or {}]} | settings)


@pytest.mark.parametrize(
    "address",
    [
        "127.0.0.1",
        "127.9.9.9",
        "::1",
        "::",
        "0.0.0.0",
        "0.1.2.3",
        "10.0.0.5",
        "fd00::5",
        "::ffff:127.0.0.1",
        "::ffff:10.0.0.5",
        "::127.0.0.1",
        "64:ff9b::a00:5",
        "2002:7f00:1::",
    ],
)
def test_the_node_is_refused_however_its_address_is_written(address):
    assert "sandbox.ports" in refusal(address, is_named=True)


@pytest.mark.parametrize(
    "address",
    [
        "169.254.169.254",
        "169.254.170.2",
        "::ffff:169.254.169.254",
        "64:ff9b::a9fe:a9fe",
        "fe80::1%eth0",
        "fd00:ec2::254",
        "fd20:ce::254",
        "100.100.100.200",
        "168.63.129.16",
        "192.0.0.192",
    ],
)
def test_link_local_and_metadata_addresses_are_refused(address):
    assert "credentials" in refusal(address, 80, is_named=True)


def test_a_server_of_the_run_is_refused_and_its_neighbours_are_not():
    assert "it is the run's buffer" in refusal("10.0.0.1", 8000, is_named=True)
    assert "it is a judge's server" in refusal("::ffff:10.0.0.9", 443)
    assert not refusal("10.0.0.1", 443)
    assert not refusal("10.0.0.7", 443)
    assert not refusal("2600::1", 443)


def test_a_port_of_the_run_is_refused_on_any_private_address_that_the_task_does_not_name():
    assert "list its host in sandbox.network" in refusal("192.168.7.1", 8000)
    assert not refusal("192.168.7.1", 8000, is_named=True)
    assert not refusal("11.0.0.1", 8000)


@pytest.mark.parametrize(
    ("host", "is_allowed"),
    [
        ("pypi.example", True),
        ("a.files.example", True),
        ("a.b.files.example", True),
        ("files.example", False),
        ("myfiles.example", False),
        ("a.pypi.example", False),
        ("pypi.example.evil.example", False),
    ],
)
def test_a_list_allows_its_hosts_alone(host, is_allowed):
    found = rules.name_refusal(host, 443, ["PyPI.example.", "*.files.example"], SERVERS)

    assert found == "" if is_allowed else "sandbox.network" in found


def test_some_names_are_refused_where_only_another_proxy_could_look_them_up():
    assert "judge's server" in rules.name_refusal("grader.example", 443, None, SERVERS)
    assert "this node" in rules.name_refusal("a.localhost", 80, None, SERVERS)
    assert "credentials" in rules.name_refusal("metadata.google.internal", 80, None, SERVERS)
    assert not rules.name_refusal("grader.example", 80, None, SERVERS)


def test_a_target_is_read_as_its_host():
    assert target_of(b"CONNECT", b"[::1]:22") == ("::1", 22, None)
    assert target_of(b"GET", b"http://good.example@Other.example?a") == ("other.example", 80, "/?a")
    for bad in b"/path", b"https://a.example/", b"http://a:99999/", b"http://%6cocalhost/":
        with pytest.raises(ValueError, match=r"."):
            target_of(b"GET", bad)
    with pytest.raises(ValueError, match="HOST:PORT"):
        target_of(b"CONNECT", b"a.example")


def test_every_server_that_a_config_names_is_found(monkeypatch):
    monkeypatch.setenv("https_proxy", "user:secret@gate:3128")
    part = {"judge": {"name": "llm", "options": {"url": "https://Grader.example/v1"}}}
    task = {
        "teacher": {"urls": ["http://teacher:30001"]},
        "roles": {"own": "policy", "other": {"url": "http://opponent:30002/v1", "model": "m"}},
        "judge": {"name": "weighted", "options": {"parts": {"style": part}}},
    }
    inference = {
        "buffer_address": "a:1, dns:///[fd00::2]:2",
        "urls": ["http://gpu"],
        "http_port": 9,
    }
    redis_url = "redis+sentinel://:secret@s1:7,s2/primary/0"

    found = servers_of(config(task, inference=inference, redis_url=redis_url))

    assert {f"{server.host} {server.port}" for server in found} == {
        *("127.0.0.1 50051", "127.0.0.1 8000", "a 1", "a 8000", "fd00::2 2", "fd00::2 8000"),
        *(
            "gpu 80",
            "127.0.0.1 9",
            "teacher 30001",
            "grader.example 443",
            "opponent 30002",
            "gate 3128",
        ),
        *("s1 7", "s1 6379", "s2 26379", "s2 6379"),
    }


@pytest.mark.parametrize(
    ("port", "words"),
    [
        (50051, "the run's buffer"),
        (8000, "the run's buffer"),
        (6379, "the run's Redis"),
        (9000, "a judge's server"),
        (20_500, "engines"),
        (61_000, "endpoint"),
        (0, "no port"),
    ],
)
def test_ports_of_the_run_are_refused_at_the_start(port, words):
    judge = {"name": "http", "options": {"url": "http://127.0.0.1:9000/score"}}

    def network(port):
        task = {"judge": judge, "sandbox": {"ports": [port]}}
        return Network(config(task, redis_url="redis://127.0.0.1"))

    network(9001)
    with pytest.raises(SetupError, match=f"task default: sandbox.ports: .*{words}"):
        network(port)
