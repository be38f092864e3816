"""Runs `rolloutd up` beside the demo's trainer, as a user would in another terminal."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rolloutd.errors import SetupError
from rolloutd.system.child import tethered

_START_TIMEOUT_S = 600  # The first start downloads the tokenizer, and perhaps Valkey.
_STOP_GRACE_S = 15


@contextmanager
def services(model: str, folder: Path) -> Iterator[str]:
    """Gives the buffer's address. Free ports and a new state folder keep other runs out of harm."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("ROLLOUTD_")}
    env |= {
        "ROLLOUTD_MODEL": model,
        "ROLLOUTD_STATE_DIR": str(folder / "state"),
        "ROLLOUTD_BUFFER__GRPC_PORT": "0",
        "ROLLOUTD_BUFFER__HTTP_PORT": "0",
    }
    up = [sys.executable, "-m", "rolloutd", "up", str(Path(__file__).with_name("run.yaml"))]
    log = folder / "services.log"
    with (
        log.open("wb") as output,
        subprocess.Popen(
            tethered(up, _STOP_GRACE_S),
            env=env,
            stdin=subprocess.PIPE,  # Leaving this block closes it, which stops the services.
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as process,
    ):
        yield _address(process, log)


def _address(process: subprocess.Popen[bytes], log: Path) -> str:
    deadline = time.monotonic() + _START_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline:
        if found := re.search(r"gRPC on (\S+),", log.read_text()):
            return found[1]
        time.sleep(0.1)
    last_line = ["no output", *log.read_text().splitlines()][-1].removeprefix("error: ")
    raise SetupError(f"the services did not start: {last_line}")
