"""Opens a port, or says which setting to change."""

import os
import socket

from rolloutd.config.services import join_address
from rolloutd.errors import SetupError


def listen(host: str, port: int, setting: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        address = join_address(host, port)
        raise SetupError(f"cannot listen on {address} ({setting}): {cause}") from None
