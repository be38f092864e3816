"""The run's own servers, as its config names them. No sandbox may reach one."""

import contextlib
import urllib.request
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

from rolloutd.config import Config
from rolloutd.config.script import leaves_of
from rolloutd.config.services import ENGINE_PORTS
from rolloutd.config.task import Judge
from rolloutd.system.addresses import is_this_machine
from rolloutd.system.channels import split_addresses

USUAL_PORTS = {"http": 80, "https": 443}
_REDIS_PORT = 6379


class Server(NamedTuple):
    what: str
    host: str
    port: int


def servers_of(config: Config) -> list[Server]:
    buffer, inference = config.buffer, config.inference
    places = [("the run's buffer", f"//{buffer.local_address(buffer.grpc_port)}")]
    places += [("the run's buffer", f"//{one}") for one in _buffer_addresses(config)]
    places += [("one of the run's engines", url) for url in inference.urls]
    for task in config.all_tasks:
        places += [("a teacher", url) for url in (task.teacher.urls if task.teacher else ())]
        places += [("a judge's server", url) for url in _judge_urls(task.judge)]
        frozen = (role for role in task.roles.values() if not isinstance(role, str))
        places += [("a frozen role's server", str(role.url)) for role in frozen]
    # Whoever reaches it could ask it for any of the others.
    proxies = filter(None, map(service_proxy, USUAL_PORTS))
    places += [("the service's own proxy", proxy.geturl()) for proxy in proxies]
    found = [server for what, url in places for server in _at(what, url)]
    found += [s._replace(port=buffer.http_port) for s in found if s.what == "the run's buffer"]
    if inference.http_port:
        found.append(Server("an inference service", "127.0.0.1", inference.http_port))
    if config.redis_url:
        found += _redis_servers(config.redis_url.get_secret_value())
    return list(dict.fromkeys(found))


def service_proxy(scheme: str) -> SplitResult | None:
    """The proxy that the service's own variables name for `http` or `https`."""
    if not (url := urllib.request.getproxies_environment().get(scheme)):
        return None
    return urlsplit(url if "://" in url else f"http://{url}")


def port_refusal(port: int, servers: Sequence[Server], config: Config) -> str:
    """Why a port of the node's loopback may not be forwarded, or nothing. It may wait for DNS."""
    if not port:
        return "0 is no port"
    for server in servers:
        if server.port == port and is_this_machine(server.host):
            return (
                f"{port} belongs to {server.what}, which no sandbox may reach. Give the sandbox a "
                "server of its own, on another port"
            )
    launches = not config.inference.urls and config.inference.engine != "transformers"
    if launches and port in ENGINE_PORTS:
        return (
            f"the run's engines listen on ports from {ENGINE_PORTS[0]} to {ENGINE_PORTS[-1]}. Move "
            f"your server from {port} to another"
        )
    return ""


def _buffer_addresses(config: Config) -> Iterator[str]:
    for address in split_addresses(config.inference.buffer_address or ""):
        yield address.removeprefix("dns:").rpartition("/")[2]  # gRPC also takes dns:///HOST:PORT.


def _redis_servers(url: str) -> Iterator[Server]:
    scheme, _, rest = url.partition("://")
    hosts = rest.partition("/")[0].partition("?")[0].rpartition("@")[2]
    for host in hosts.split(",") if scheme != "unix" else ():
        is_sentinel = scheme.endswith("+sentinel")
        usual = 20_000 + _REDIS_PORT if is_sentinel else _REDIS_PORT
        yield from _at("the run's Redis", f"//{host or 'localhost'}", usual)
        if is_sentinel:  # Only the sentinels know where the primary is, but this is its usual port.
            yield from (
                s._replace(port=_REDIS_PORT) for s in _at("the run's Redis", f"//{host}", 1)
            )


def _judge_urls(judge: Judge) -> Iterator[str]:
    for leaf in leaves_of(judge):
        if leaf.name in ("http", "llm") and isinstance(url := leaf.options.get("url"), str):
            yield url


def _at(what: str, url: str, usual_port: int = 443) -> Iterator[Server]:
    with contextlib.suppress(ValueError):  # Whatever uses this address says what is wrong with it.
        parts = urlsplit(url)
        if parts.hostname:
            port = parts.port or USUAL_PORTS.get(parts.scheme, usual_port)
            yield Server(what, parts.hostname.rstrip("."), port)
