"""Starts sandboxes under bubblewrap, and passes each request to the sandbox's keeper."""

import asyncio
import contextlib
import errno
import os
import posixpath
import shutil
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

from rolloutd.config.sandbox import HOST_IMAGE
from rolloutd.errors import SetupError
from rolloutd.sandbox.base import (
    FILE_BYTES,
    FRESH_FOLDERS,
    Command,
    File,
    Instance,
    Output,
    Provider,
    SandboxError,
    SandboxLost,
    SandboxUnavailable,
    Spec,
    Tools,
)
from rolloutd.sandbox.bubblewrap import view
from rolloutd.sandbox.bubblewrap.images import Image, image_for, remove_leftovers
from rolloutd.sandbox.bubblewrap.keeper.commands import RunRequest
from rolloutd.sandbox.bubblewrap.launcher import ask, launchers_socket, readable
from rolloutd.system import conda
from rolloutd.system.launcher import socket_pair

_REMEDY = (
    "Sandboxes need Linux 5.14 or newer, and the right to make user namespaces. Under Compose, add "
    "-f deploy/compose.sandbox.yml. On Kubernetes, apply deploy/kubernetes-sandbox. On Ubuntu "
    "24.04, run: sysctl kernel.apparmor_restrict_unprivileged_userns=0"
)
_ANSWER_S = 120  # For all but a command, which has a limit of its own.
_STOP_S = 10
_STARTS_AT_ONCE = 16


class Bubblewrap(Provider):
    def __init__(self) -> None:
        self._program: Path | None = None
        self._starting = asyncio.Semaphore(_STARTS_AT_ONCE)

    async def open(self) -> None:
        """Finds bubblewrap, and tries a sandbox."""
        if sys.platform != "linux":
            raise SetupError(f"no sandbox can run here. {_REMEDY}")
        self._program = await _find_program()
        await remove_leftovers()
        try:
            await (await self.start(Spec())).stop()
        except SandboxUnavailable as error:
            raise SetupError(f"{error}. {_REMEDY}") from None

    async def start(self, spec: Spec) -> "BubblewrapInstance":
        assert self._program, "the provider has not been opened"
        image = None
        if spec.image != HOST_IMAGE:
            as_written = bool(spec.harbor_task)
            image = await image_for(
                spec.image, view.owner(), spec.build_timeout_s, as_written=as_written
            )
        async with self._starting:
            plan = await asyncio.to_thread(view.plan_for, spec, image, self._program)
            with contextlib.ExitStack() as unless_started:
                try:
                    control, theirs = socket_pair()
                    unless_started.enter_context(control)
                    with theirs:
                        async with asyncio.timeout(_ANSWER_S):
                            pid, _ = await ask(launchers_socket(), plan, passing=theirs)
                except (OSError, SandboxLost) as error:
                    cause = getattr(error, "strerror", None) or str(error) or "it took too long"
                    raise SandboxUnavailable(f"no sandbox can start: {cause}") from None
                unless_started.pop_all()
        return BubblewrapInstance(spec, image, control, pid)


class BubblewrapInstance(Instance):
    can_listen = True

    def __init__(self, spec: Spec, image: Image | None, control: socket.socket, pid: int) -> None:
        self.workdir, self.keeper_pid = view.workdir_of(spec, image), pid
        self._env, self._control = view.variables(spec, image), control
        self._is_stopped = False

    async def run(self, command: Command) -> Output:
        request = RunRequest(
            words=list(map(str, command.words)),
            stdin=command.stdin,
            cwd=self._absolute(command.cwd or self.workdir),
            env={**self._env, **command.env},
            timeout_s=command.timeout_s,
            output_bytes=command.output_bytes,
        )
        output, _ = await ask(self._control, ("run", request), passing=command.stream)
        return Output(*output)

    async def read(self, path: str) -> bytes:
        data: bytes = (await self._ask_about("read", path, FILE_BYTES))[0]
        return data

    async def write(self, path: str, data: bytes) -> None:
        if len(data) > FILE_BYTES:
            raise OSError(errno.EFBIG, f"it is over the limit of {FILE_BYTES} bytes", path)
        await self._ask_about("write", path, data)

    async def replace(self, folder: str, files: Mapping[str, File]) -> None:
        assert folder in FRESH_FOLDERS
        await self._ask_about("replace", folder, {name: tuple(f) for name, f in files.items()})

    async def end_processes(self) -> None:
        try:
            await self._ask("end_processes")
        except OSError as error:
            raise SandboxLost(f"the sandbox is stuck: {error.strerror}") from None

    async def remember_tools(self) -> None:
        await self._ask_of_tools("remember_tools")

    async def restore_tools(self, tools: Tools) -> list[str]:
        return list(await self._ask_of_tools("restore_tools", FRESH_FOLDERS, *map(list, tools)))

    async def listen(self, port: int) -> socket.socket:
        return socket.socket(fileno=(await self._ask("listen", port))[1][0])

    @contextlib.asynccontextmanager
    async def folder(self, path: str) -> AsyncIterator[Path]:
        (descriptor,) = (await self._ask_about("folder", path))[1]
        try:
            yield Path(f"/proc/{os.getpid()}/fd/{descriptor}")
        finally:
            os.close(descriptor)

    async def stop(self) -> None:
        if self._is_stopped:
            return
        self._is_stopped = True
        with self._control, contextlib.suppress(OSError):  # TimeoutError is one too.
            self._control.shutdown(socket.SHUT_WR)
            async with asyncio.timeout(_STOP_S):
                await readable(self._control)  # The keeper closes it once all has ended.

    async def _ask_of_tools(self, *request: Any) -> Any:
        try:
            return (await self._ask(*request))[0]
        except OSError as error:
            raise SandboxError(f"the sandbox's files cannot be searched: {error}") from None

    def _absolute(self, path: str) -> str:
        return posixpath.join(self.workdir, path)

    async def _ask_about(self, operation: str, path: str, *arguments: Any) -> tuple[Any, list[int]]:
        try:
            return await self._ask(operation, self._absolute(path), *arguments)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None

    async def _ask(self, *request: Any) -> tuple[Any, list[int]]:
        try:
            async with asyncio.timeout(_ANSWER_S) as deadline:
                return await ask(self._control, request)
        except TimeoutError:
            if deadline.expired():
                raise SandboxLost(f"the sandbox gave no answer within {_ANSWER_S} s") from None
            raise


async def _find_program() -> Path:
    """The bubblewrap on PATH, or conda-forge's if there is none of version 0.8 or newer."""
    if found := await asyncio.to_thread(_on_path):
        return found
    remedy = "Install bubblewrap 0.8 or newer"
    return await conda.fetched("bubblewrap", "bubblewrap >=0.11", remedy) / "bin" / "bwrap"


def _on_path() -> Path | None:
    if not (found := shutil.which("bwrap")):
        return None
    usage = subprocess.run([found, "--help"], capture_output=True, timeout=_ANSWER_S).stdout
    return Path(found).resolve() if b"--disable-userns" in usage else None
