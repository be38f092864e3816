"""One of Harbor's environments, as an `Instance`."""

import asyncio
import contextlib
import errno
import os
import posixpath
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Coroutine, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from rolloutd.sandbox.base import (
    FILE_BYTES,
    FRESH_FOLDERS,
    Command,
    File,
    Instance,
    Output,
    SandboxError,
    SandboxLost,
    Spec,
)
from rolloutd.sandbox.harbor_provider.channel import Channel, Unanswered, User
from rolloutd.sandbox.harbor_provider.scripts import KILLED, Script, decode, output_in
from rolloutd.system.aio import finish_in_thread

_NO_LIMIT_S = 24 * 3600
_GRACE_S = 30  # Beyond a command's own time, which the sandbox measures.
_CANCELS = 5
_ERRNOS = sorted(errno.errorcode, key=lambda number: -len(os.strerror(number)))


class HarborInstance(Instance):
    def __init__(
        self,
        channel: Channel,
        spec: Spec,
        remove: Callable[[], None],
        in_background: Callable[[Coroutine[Any, Any, None]], None],
    ) -> None:
        self._channel, self._spec = channel, spec
        self._remove: Callable[[], None] | None = remove
        self._in_background = in_background
        self._root: User = None  # Some providers need `su` for any user that is named.
        self._spared: list[str] = []
        self._ending = asyncio.Lock()

    async def prepare(self) -> None:
        """Raises SandboxError. Nothing changes inside until it is known to be a sandbox."""
        try:
            facts = await self._survey()
            if lacking := facts["lacks"]:
                raise SandboxError(f"the image lacks {', '.join(lacking)}")
            if _own_spaces() & set(facts["space"]):
                raise SandboxError("the sandbox would share this machine's processes or files")
            self.workdir = self._spec.workdir or facts["folder"][0].rstrip("/") or "/app"
            if facts["user"] != ["0"]:
                self._root = "root"
                try:
                    facts = await self._survey()
                except SandboxLost as error:
                    raise Unanswered(f"its user is not root, nor can become it: {error}") from None
            self._spared = facts["spare"]
            await self._do(Script("workdir", path=self.workdir), self._root)
            for path, data in self._spec.files.items():
                await self._do(Script("write", path=str(path), data=data, mode="555"), self._root)
        except Unanswered as error:
            raise SandboxError(f"cannot prepare the sandbox: {error}") from None

    async def _survey(self) -> dict[str, list[str]]:
        facts = defaultdict(list)
        for line in (await self._channel.ask(Script("survey"), self._root, cwd=None)).splitlines():
            name, _, value = line.partition(" ")
            facts[name].append(value)
        return facts

    async def run(self, command: Command) -> Output:
        self._channel.note((tuple(command.words), hash(command.stdin), command.cwd))
        env = {**self._spec.env, **command.env}
        try:
            script = Script(
                "run",
                words=command.words,
                input=command.stdin,
                cwd=posixpath.join(self.workdir, command.cwd or ""),
                env=[f"{name}={value}" for name, value in env.items()],
                seconds="" if command.timeout_s is None else f"{max(command.timeout_s, 0.001):.3f}",
                start=max(1, command.output_bytes - command.output_bytes // 2),
                end=command.output_bytes // 2 + 1,  # One more byte shows that some were dropped.
                file_kb=self._spec.disk_mb << 10,
            )
        except ValueError as error:
            return Output(126, b"", f"cannot run the command: {error}\n".encode())
        limit_s = (command.timeout_s or _NO_LIMIT_S) + _GRACE_S
        asking = asyncio.create_task(self._channel.ask(script, None, limit_s))
        try:
            return output_in(await asyncio.shield(asking), command.output_bytes)
        except asyncio.CancelledError:
            self._in_background(self._cancel(script, asking))
            raise
        except Unanswered as error:
            if error.timed_out:
                await self._cancel(script, asking)
            return Output(KILLED, b"", f"{error}\n".encode(), error.timed_out, error.out_of_memory)

    async def _cancel(self, script: Script, asking: asyncio.Task[str]) -> None:
        """It tries again, as the command may not have begun."""
        with contextlib.suppress(Unanswered, SandboxLost):  # The next call finds that out too.
            for _ in range(_CANCELS):
                await self._channel.ask(Script("cancel", mark=script.mark), self._root)
                if (await asyncio.wait([asking], timeout=1))[0]:
                    break
        asking.cancel()
        await asyncio.gather(asking, return_exceptions=True)

    async def read(self, path: str) -> bytes:
        data = decode(await self._on_file("read", path, most=FILE_BYTES + 1))
        if len(data) > FILE_BYTES:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG), path)
        return data

    async def write(self, path: str, data: bytes) -> None:
        if len(data) > FILE_BYTES:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG), path)
        self._channel.note((path, hash(data)))
        await self._on_file("write", path, data=data, mode="")

    async def _on_file(self, name: str, path: str, **values: str | int | bytes) -> str:
        try:
            script = Script(name, path=posixpath.join(self.workdir, path), **values)
            return await self._do(script, None)
        except (Unanswered, ValueError) as error:
            for number in _ERRNOS:
                if str(error).endswith(os.strerror(number)):
                    raise OSError(number, os.strerror(number), path) from None
            raise OSError(errno.EINVAL, str(error), path) from None

    async def replace(self, folder: str, files: Mapping[str, File]) -> None:
        """If even root cannot do it, the sandbox is ruined, so that no planted file is read."""
        if folder not in FRESH_FOLDERS:
            raise ValueError(f"{folder} is not one of {', '.join(FRESH_FOLDERS)}")
        if any(name.startswith("/") or ".." in name.split("/") for name in files):
            raise ValueError(f"a file would lie outside {folder}")
        self._channel.note(folder)
        above = map(str, reversed(PurePosixPath(folder).parents[:-1]))
        try:
            await self._do(Script("empty", folders=[*above, folder]), self._root)
            if files:
                await self._upload(folder, files)
                programs = [name for name, file in files.items() if file.is_executable]
                await self._do(Script("permit", folder=folder, programs=programs), self._root)
        except Unanswered as error:
            self._channel.ruin(f"{folder} cannot be replaced: {error}")

    async def _upload(self, folder: str, files: Mapping[str, File]) -> None:
        try:
            copy = Path(tempfile.mkdtemp(dir=self._channel.record))
            try:
                await finish_in_thread(_write_files, copy, files)
                await self._channel.upload(copy, folder)
            finally:
                await finish_in_thread(shutil.rmtree, copy, True)
        except OSError as error:
            raise SandboxLost(f"cannot write to {self._channel.record}: {error}") from None

    async def end_processes(self) -> None:
        """If some cannot be ended, the sandbox is ruined, so that no test goes in."""
        async with self._ending:  # Two would stop each other.
            for _ in range(3):
                with contextlib.suppress(Unanswered):
                    await self._do(Script("end_processes", spare=self._spared), self._root)
                    return
            self._channel.ruin("its processes cannot be ended")

    async def stop(self) -> None:
        """The removal takes seconds, and goes on after this returns."""
        self._channel.close()
        remove, self._remove = self._remove, None
        if remove:
            remove()

    async def _do(self, script: Script, user: User) -> str:
        """For a script whose last line is `done`. Raises `Unanswered` with any other."""
        printed = await self._channel.ask(script, user)
        text, _, last_line = printed.rpartition("\n")
        if last_line != "done":
            raise Unanswered(printed[-500:] or "it failed")
        return text


def _own_spaces() -> set[str]:
    with contextlib.suppress(OSError):  # This is not Linux, as the sandbox is.
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return {f"{boot} {Path('/proc/self/ns', kind).readlink()}" for kind in ("pid", "mnt")}
    return set()


def _write_files(folder: Path, files: Mapping[str, File]) -> None:
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(file.data)
