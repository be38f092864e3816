"""Runs a program with `sandbox: false`. Nothing that it starts outlasts it or the service."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from rolloutd.inference.agents.held_folder import HeldFolder
from rolloutd.inference.agents.program import ending
from rolloutd.inference.agents.program.ending import Ending
from rolloutd.inference.agents.program.options import INPUT, RESULT, Options
from rolloutd.inference.agents.session import Session
from rolloutd.sandbox.needs import find_executable
from rolloutd.sandbox.own_command import inherited_variables
from rolloutd.system.child import tethered

log = logging.getLogger(__name__)

_OF_THE_USER = ("USER", "LOGNAME", "SHELL")
_GRACE_S = 3.0  # Between SIGTERM and SIGKILL.
_READ_BYTES = 1 << 16
_READ_PAUSE_S = 0.005  # A flood of output slows its program, and not the event loop.


class OnNode:
    def __init__(self, options: Options, held: HeldFolder) -> None:
        """Raises ValueError."""
        self._options, self._held = options, held
        of_user = {name: os.environ[name] for name in _OF_THE_USER if name in os.environ}
        self._inherited = inherited_variables() | of_user
        self._executable = find_executable(options.command, options.env, held.original)

    async def run(self, context: Session, given: str) -> Ending:
        options, workdir, endpoint = self._options, context.workdir, context.endpoint
        executable, folder = self._executable, await asyncio.to_thread(self._held.current)
        if executable.is_relative_to(self._held.original):
            executable = folder / executable.relative_to(self._held.original)
        command = [str(executable), *options.arguments(context, endpoint, folder)]
        # In the user's home, an agent would find a login and send the prompts to its maker.
        private = {"HOME": workdir.with_name("home"), "TMPDIR": workdir.with_name("tmp")}
        env = {name: str(path) for name, path in private.items()} | self._inherited
        env |= options.variables(endpoint, folder, workdir.parent)
        ending.check_arguments(command, env)
        try:
            for path in private.values():
                path.mkdir()
            await asyncio.to_thread(workdir.with_name(INPUT).write_text, given)
            async with _running(command, workdir, env) as process:
                is_in_time = await ending.ends_in_time(process.status, options.timeout_s, context)
        except (OSError, ValueError) as error:
            raise ending.not_started(error) from None
        if not is_in_time:
            ended = ending.overrun(options.timeout_s)
        elif status := process.status.result():
            ended = Ending(failure=ending.exit_words(status))
        else:
            result = await asyncio.to_thread(os.path.realpath, workdir.with_name(RESULT))
            ended = await asyncio.to_thread(ending.with_result, Path(result))
        return replace(ended, stderr=process.stderr)


class _Process:
    """`status` is done once the program has ended, with all that it started."""

    def __init__(self, tether: asyncio.subprocess.Process) -> None:
        self._tether = tether
        self._stderr = b""
        self.status = asyncio.create_task(self._read_to_the_end())

    @property
    def stderr(self) -> str:
        return self._stderr.decode(errors="replace").strip()

    async def stop(self) -> None:
        if self._tether.stdin:
            self._tether.stdin.close()
        await asyncio.wait([self.status], timeout=2 * _GRACE_S)
        if not self.status.done():
            log.warning("some processes of a program have not ended (under %d)", self._tether.pid)

    async def _read_to_the_end(self) -> int:
        while self._tether.stderr and (data := await self._tether.stderr.read(_READ_BYTES)):
            self._stderr = (self._stderr + data)[-ending.STDERR_BYTES :]
            await asyncio.sleep(_READ_PAUSE_S)
        return await self._tether.wait()


@contextlib.asynccontextmanager
async def _running(
    command: Sequence[str], folder: Path, env: Mapping[str, str]
) -> AsyncIterator[_Process]:
    """Raises OSError or ValueError if the system does not take these arguments."""
    tether = await asyncio.create_subprocess_exec(
        *tethered(command, _GRACE_S),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.PIPE,
        cwd=folder,
        env=env,
        start_new_session=True,  # Ctrl-C reaches only the service, which stops in order.
    )
    process = _Process(tether)
    try:
        yield process
    finally:
        await process.stop()
