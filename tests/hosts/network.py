"""Hosts on one machine: network namespaces on a switch of their own, with no way out."""

import contextlib
import ctypes
import secrets
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_CLONE_NEWNET = 0x40000000


class Unavailable(Exception):
    """This machine or user cannot make hosts."""


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, text=True, timeout=30)


class Host:
    def __init__(self, name, address, namespace, switch):
        self.name, self.address, self.namespace, self._switch = name, address, namespace, switch

    def command(self, *words):
        return ["ip", "netns", "exec", self.namespace, *map(str, words)]

    def call(self, function):
        """Runs it in a thread whose new sockets are this host's."""

        def inside():
            with Path("/run/netns", self.namespace).open() as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
            return function()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(inside).result()

    def set_link(self, *, up):
        """At the switch's end, as when a cable is pulled: packets vanish, and nobody is told."""
        _ip("-n", self._switch, "link", "set", self.name, "up" if up else "down")


@contextlib.contextmanager
def hosts(*names):
    """Gives the hosts by name. Each knows the others by those names."""
    switch = f"rolloutd-{secrets.token_hex(3)}"
    made = {
        name: Host(name, f"10.77.0.{number}", f"{switch}-{name}", switch)
        for number, name in enumerate(names, 1)
    }
    known = "127.0.0.1 localhost\n" + "".join(f"{h.address} {h.name}\n" for h in made.values())
    with contextlib.ExitStack() as stack:
        try:
            _ip("netns", "add", switch)
            stack.callback(_ip, "netns", "delete", switch)
            _ip("-n", switch, "link", "add", "switch", "up", "type", "bridge")
        except FileNotFoundError:
            raise Unavailable("the `ip` command of iproute2 is not installed") from None
        except subprocess.CalledProcessError as error:
            raise Unavailable(f"`{' '.join(error.cmd)}` failed: {error.stderr.strip()}") from None
        for host in made.values():
            _ip("netns", "add", host.namespace)
            stack.callback(_ip, "netns", "delete", host.namespace)
            (files := Path("/etc/netns", host.namespace)).mkdir(parents=True)
            stack.callback(shutil.rmtree, files)
            (files / "hosts").write_text(known)
            peer = ("peer", "name", "eth0", "netns", host.namespace)
            _ip("-n", switch, "link", "add", host.name, "type", "veth", *peer)
            _ip("-n", switch, "link", "set", host.name, "master", "switch", "up")
            _ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "eth0")
            for link in "lo", "eth0":
                _ip("-n", host.namespace, "link", "set", link, "up")
        yield made
