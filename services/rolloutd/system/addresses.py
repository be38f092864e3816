"""Which of this machine's addresses another machine would see. These calls may block on DNS."""

import ipaddress
import socket

_ANY_PORT = 9


def own_address(toward: str) -> str:
    """The address from which this machine reaches a host. No packet is sent to that host.

    Raises:
        OSError: The name is unknown, or there is no route to it.
    """
    family, kind, _, _, peer = socket.getaddrinfo(toward, _ANY_PORT, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(peer)
        return str(probe.getsockname()[0])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def host_of(address: str) -> str:
    """Takes `host:port` or `[host]:port`."""
    return address.rpartition(":")[0].strip("[]")


def is_this_machine(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM)[0]
        with socket.socket(found[0], found[1]) as probe:
            probe.bind(found[4])  # Only an address of this machine can be bound.
    except OSError:
        return False
    return True
