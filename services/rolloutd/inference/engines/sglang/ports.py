"""Holds a port for a server that will bind it only minutes from now."""

import random
import socket

from rolloutd.errors import SetupError

# SGLang draws its own from 22000 up, and the kernel gives outgoing connections those from 32768.
_PORTS = range(20_000, 22_000)


def hold_port() -> socket.socket:
    """Gives a bound socket that never listens. Any other service that asks gets another port.

    The bind is exclusive, so it fails on a port that is held. Allowing reuse afterwards lets in a
    server that allows it too, as SGLang's HTTP server and torch's store do.
    """
    for port in random.sample(_PORTS, 200):
        holder = socket.socket()
        try:
            holder.bind(("", port))
        except OSError:
            holder.close()
            continue
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return holder
    raise SetupError(f"found no free port for SGLang between {_PORTS.start} and {_PORTS.stop}")
