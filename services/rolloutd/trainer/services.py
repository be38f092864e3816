"""Runs `rolloutd up` beside a trainer, as a user would in another terminal."""

import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from rolloutd.errors import SetupError
from rolloutd.system.child import end_of_log, open_log, tethered

_START_TIMEOUT_S = 600  # The first start downloads the tokenizer, and perhaps Valkey.
_STOP_GRACE_S = 15


@dataclass(frozen=True)
class Services:
    address: str
    process: subprocess.Popen[bytes]
    log: Path


def start(
    arguments: Sequence[str], grace_s: float, env: Mapping[str, str], log: IO[bytes] | None = None
) -> subprocess.Popen[bytes]:
    """Runs a command of rolloutd's. Leaving its block closes its input, which stops it."""
    words = tethered([sys.executable, "-m", "rolloutd", *arguments], grace_s)
    return subprocess.Popen(
        words, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
    )


@contextmanager
def services(config: Path, env: Mapping[str, str], log: Path) -> Iterator[Services]:
    """They stop when the block ends, or when this process is killed."""
    with open_log(log) as output:
        begin = log.stat().st_size
        with start(["up", str(config)], _STOP_GRACE_S, env, output) as process:
            yield Services(_address(process, log, begin), process, log)


def last_words(log: Path) -> str:
    return ["no output", *end_of_log(log, 4096).splitlines()][-1].removeprefix("error: ")


def _address(process: subprocess.Popen[bytes], log: Path, begin: int) -> str:
    deadline = time.monotonic() + _START_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline:
        if found := re.search(rb"gRPC on (\S+),", log.read_bytes()[begin:]):
            return found[1].decode()
        time.sleep(0.1)
    raise SetupError(f"the services did not start: {last_words(log)}")
