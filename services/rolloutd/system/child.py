"""A long-running child, such as Redis or a model server."""

import asyncio
import contextlib
import os
import sys
from asyncio.subprocess import PIPE
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Self

from rolloutd.errors import SetupError

_TETHER = Path(__file__).with_name("tether.py")


def tethered(command: Sequence[str], grace_s: float, *, share_input: bool = False) -> list[str]:
    """A command line that runs `command` for as long as its own standard input stays open."""
    flags = ["--share-input"] * share_input
    return [sys.executable, "-I", "-S", str(_TETHER), str(grace_s), *flags, *command]


async def start_tethered(
    command: Sequence[str], grace_s: float, *, share_input: bool = False, **options: Any
) -> asyncio.subprocess.Process:
    """In a session of its own, so Ctrl-C reaches only the parent, which stops in order."""
    words, options = tethered(command, grace_s, share_input=share_input), {"stdin": PIPE} | options
    starting = asyncio.create_task(
        asyncio.create_subprocess_exec(*words, start_new_session=True, **options)
    )
    try:
        return await asyncio.shield(starting)
    except asyncio.CancelledError:  # asyncio would kill the tether, and so orphan its command.
        with contextlib.suppress(OSError):  # It never started, or has ended.
            (process := await starting).terminate()
            if process.stdin:
                process.stdin.close()
            await process.communicate()
        raise


def open_log(log: Path) -> IO[bytes]:
    """It is private, since a child may print its keys. Raises SetupError."""
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        return os.fdopen(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab")
    except OSError as error:
        raise SetupError(f"cannot write the log {log}: {error.strerror}") from None


def end_of_log(log: Path, most_bytes: int) -> str:
    with log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - most_bytes))
        return file.read().decode(errors="replace").strip()


class Child:
    def __init__(self, process: asyncio.subprocess.Process, log: Path) -> None:
        self._process = process
        self._log = log

    @classmethod
    async def start(
        cls,
        command: Sequence[str],
        *,
        log: Path,
        grace_s: float,
        env: Mapping[str, str] | None = None,
        keep_fds: Sequence[int] = (),
    ) -> Self:
        """Starts `command`, appending its output to `log`.

        When stopped, it has `grace_s` between SIGTERM and SIGKILL. `keep_fds` stay open until it
        has exited.
        """
        env = {**os.environ, **(env or {})}
        with open_log(log) as output:
            process = await start_tethered(
                command, grace_s, stdout=output, stderr=output, env=env, pass_fds=keep_fds
            )
        return cls(process, log)

    @property
    def exited(self) -> bool:
        return self._process.returncode is not None

    @property
    def exit_code(self) -> int | None:
        """128 + N after signal N."""
        return self._process.returncode

    async def wait(self) -> None:
        await self._process.wait()

    async def stop(self) -> None:
        if self._process.stdin is not None:
            self._process.stdin.close()
        await self._process.wait()

    def describe_exit(self) -> str:
        lines = end_of_log(self._log, 4096).splitlines()
        last_words = " | ".join(line.strip() for line in lines[-2:])[-500:]
        return f"exited with status {self._process.returncode}: {last_words} (see {self._log})"
