"""Forks each plugin process, so that it starts in milliseconds and shares the imports' memory.

    service ── launcher ── tether ── host

It loads the built-in judges, and never the user's code. The tether ends the host, and all that a
judge has started, once the service closes the host's *leash*. It then writes the status there.
"""

import contextlib
import gc
import importlib
import os
import signal
import socket
import sys

from rolloutd.plugins import host, protocol
from rolloutd.plugins.judges.registry import class_of
from rolloutd.plugins.protocol import Setup
from rolloutd.system.tether import Tether


def main() -> None:
    """Ends once the service has."""
    service = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps the tethers.
    while descriptors := socket.recv_fds(service, 1, 4)[1]:
        calls, leash, errors, folder = descriptors
        with socket.socket(fileno=calls) as connection:
            if (setup := _prepared(connection)) and os.fork() == 0:
                service.close()
                _take_over(setup, errors, folder)
                _fork_under_tether(leash)
                return host.main(connection, setup)
        for descriptor in leash, errors, folder:
            os.close(descriptor)
    return None


def _prepared(connection: socket.socket) -> Setup | None:
    """None if the service no longer wants the process."""
    if not (setup := protocol.read_setup(connection)):
        return None
    for spec in setup.specs.values():
        with contextlib.suppress(Exception):  # The host will meet it too, and can report it.
            if spec.kind == "judge" and (kind := class_of(spec.plugin["name"])):
                kind.warm_up()
    gc.freeze()  # A collection in a fork would copy every page that holds an object.
    return setup


def _take_over(setup: Setup, errors: int, folder: int) -> None:
    """What a child of the service's own would inherit now."""
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(errors, 1)
    os.dup2(errors, 2)
    os.fchdir(folder)
    os.close(errors)
    os.close(folder)
    os.environb.clear()
    os.environb.update(setup.env)


def _fork_under_tether(leash: int) -> None:
    """Returns only in the fork."""
    tether = Tether(grace_s=0)
    if (pid := os.fork()) == 0:
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.close(leash)
        importlib.invalidate_caches()
        if "numpy.random" in sys.modules:  # Python seeds only its own `random` anew.
            sys.modules["numpy.random"].seed()
        return
    try:
        with contextlib.suppress(OSError):  # The fork has done so itself.
            os.setpgid(pid, pid)
        os.write(leash, bytes([tether.hold(pid, lambda: os.read(leash, 1))]))
    finally:
        os._exit(0)
