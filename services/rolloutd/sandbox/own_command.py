"""A command of the config's that runs for a rollout, such as a program or an MCP server."""

import asyncio
import logging
import os
import re
import socket
import sys
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from rolloutd.config.own_code import OwnFile
from rolloutd.config.sandbox import HOST_IMAGE
from rolloutd.config.task import Task
from rolloutd.sandbox import needs
from rolloutd.sandbox.base import Output, SandboxError, Spec
from rolloutd.system.child import start_tethered

log = logging.getLogger(__name__)

_GRACE_S = 3  # Between SIGTERM and SIGKILL.
_STDERR_BYTES = 4000
_READ_PAUSE_S = 0.005  # A flood of output slows its command, and not the event loop.

# A config may take a secret from a variable of any name. So only these are passed on.
_INHERITED = re.compile(r"PATH|TERM|TZ|LANG|LC_\w+|VIRTUAL_ENV|PYTHONPATH|LD_LIBRARY_PATH")
_RUNS_A_CONTAINER = re.compile(r"\b(docker|podman|nerdctl)( +container)? +(run|exec|compose)\b")


def _inherited_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}


class OwnCommand:
    """In a sandbox. Under `image: host` it is the node's, and under any other the image's."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        folder: Path,
        files: Iterable[OwnFile],
        task: Task,
    ) -> None:
        """`command` and `env` may hold `{config_dir}`, which is `folder`. Raises ValueError."""
        assert task.sandbox
        if container := _RUNS_A_CONTAINER.search(" ".join(command)):
            raise ValueError(
                f"a sandbox cannot reach {container[1]}. Give the task sandbox: false, or name the "
                "container's image in sandbox.image and run its command directly"
            )
        name = command[0].replace("{config_dir}", str(folder))
        self._of_image = str(folder / name) if "/" in name and (folder / name).exists() else name
        self._files = {file.path: file.text for file in files}
        self._named = needs.named_paths(command, env, folder) - self._files.keys()
        if self._named and task.sandbox.provider != "bubblewrap":
            raise ValueError(
                f"the provider {task.sandbox.provider} cannot show {min(self._named)}; put it in "
                "the image"
            )
        self._inherited = _inherited_variables()
        # Folders of the node's PATH may not show, and then `python` is still the service's.
        path = [*os.get_exec_path(), str(Path(sys.executable).parent)]
        self._inherited["PATH"] = os.pathsep.join(dict.fromkeys(path))
        self._of_host, self._needed, self._not_on_host = "", set[Path](), ""
        try:
            env = {**task.sandbox.env, **env}
            self._of_host = str(needs.find_executable(command, env, folder))
            self._needed = needs.needed_paths(command, env, folder, self._inherited)
        except ValueError as error:
            self._not_on_host = str(error)
            if task.sandbox.image == HOST_IMAGE and not task.dataset.is_harbor:
                raise

    def amend(self, spec: Spec) -> Spec:
        """Adds what the command needs to start. Raises SandboxError."""
        if spec.image == HOST_IMAGE and self._not_on_host:
            raise SandboxError(self._not_on_host)
        paths = self._needed - self._files.keys() if spec.image == HOST_IMAGE else self._named
        read = [*spec.read, *sorted(paths)]
        return replace(spec, read=read, files={**self._files, **spec.files})

    def executable(self, spec: Spec) -> str:
        """The command's first word, in such a sandbox."""
        return self._of_host if spec.image == HOST_IMAGE else self._of_image

    def inherited(self, spec: Spec) -> dict[str, str]:
        """The service's variables that it gets in such a sandbox."""
        inherited = self._inherited if spec.image == HOST_IMAGE else {}
        return {name: value for name, value in inherited.items() if name not in spec.env}


class NodeCommand:
    """With `sandbox: false`. Nothing that it starts outlasts it or the service."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], folder: Path) -> None:
        """As for `OwnCommand`."""
        self._folder, self._executable = folder, needs.find_executable(command, env, folder)
        self.inherited = _inherited_variables()

    def executable(self, config_dir: Path) -> str:
        """`config_dir` may be a copy of the config's folder."""
        if self._executable.is_relative_to(self._folder):
            return str(config_dir / self._executable.relative_to(self._folder))
        return str(self._executable)


@asynccontextmanager
async def running_on_node(
    words: Sequence[str], cwd: Path, env: Mapping[str, str], stream: socket.socket | None = None
) -> AsyncIterator[asyncio.Task[Output]]:
    """Raises OSError or ValueError if the system does not take these arguments.

    The command ends with the block. One that has a `stream` for its stdin and stdout ends when the
    other end of that closes. The task is done once all that it started has ended too.
    """
    stdin, stdout = (stream.fileno(), stream.fileno()) if stream else (PIPE, DEVNULL)
    options = {"stdin": stdin, "stdout": stdout, "stderr": PIPE, "cwd": cwd, "env": env}
    tether = await start_tethered(words, _GRACE_S, share_input=bool(stream), **options)

    async def read_to_the_end() -> Output:
        stderr = b""
        while tether.stderr and (data := await tether.stderr.read(1 << 16)):
            stderr = (stderr + data)[-_STDERR_BYTES:]
            await asyncio.sleep(_READ_PAUSE_S)
        return Output(await tether.wait(), b"", stderr)

    running = asyncio.create_task(read_to_the_end())
    try:
        yield running
    finally:
        if tether.stdin:
            tether.stdin.close()
        if not (await asyncio.wait([running], timeout=2 * _GRACE_S))[0]:
            log.warning("some processes of %s have not ended (under %d)", words[0], tether.pid)
