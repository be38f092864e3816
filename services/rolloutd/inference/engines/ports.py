"""Holds a port for a server that will bind it only minutes from now."""

import random
import socket

from rolloutd.config.services import ENGINE_PORTS
from rolloutd.errors import SetupError


def hold_port() -> socket.socket:
    """Gives a bound socket that never listens. Any other service that asks gets another port.

    The bind is exclusive, so it fails on a port that is held. Allowing reuse afterwards lets in a
    server that allows it too, as uvicorn and torch's store do.
    """
    for port in random.sample(ENGINE_PORTS, 200):
        holder = socket.socket()
        try:
            holder.bind(("", port))
        except OSError:
            holder.close()
            continue
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return holder
    raise SetupError(
        f"found no free port for a server between {ENGINE_PORTS.start} and {ENGINE_PORTS.stop}"
    )
