"""Each use of `context.sandbox` as a value, which can be stored, or sent to another process.

Steps and results lie in a rollout's journal as JSON, so they are a stored format.
"""

import errno
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import msgspec

from rolloutd.core.sandbox import CommandResult, Sandbox
from rolloutd.sandbox.base import FILE_BYTES, Command
from rolloutd.sandbox.running import Running, shell_words


class Run(msgspec.Struct, tag="run", omit_defaults=True):
    command: str | list[str]
    stdin: bytes = b""
    cwd: str | None = None
    env: dict[str, str] = {}
    timeout_s: float | None = None


class Read(msgspec.Struct, tag="read"):
    path: str


class Write(msgspec.Struct, tag="write"):
    path: str
    data: bytes


class Other(msgspec.Struct, tag="other"):
    """An effect that a part of the service has had on the sandbox, and knows how to repeat."""

    kind: str
    data: Any


Step = Run | Read | Write


class Result(msgspec.Struct, omit_defaults=True):
    code: int = 0  # A command's exit code, or the errno of a read or a write.
    error: str = ""
    data: bytes = b""
    stdout: str = ""
    stderr: str = ""
    timed_out: bool = False
    seconds: float = 0


class SteppedSandbox(Sandbox):
    """Checks its caller's arguments, so that a mistake never looks like a lost sandbox."""

    def __init__(self, take: Callable[[Step], Awaitable[Result]]) -> None:
        self._take = take

    async def run(
        self,
        command: str | Sequence[str],
        *,
        stdin: str | bytes = b"",
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout_s: float | None = None,
    ) -> CommandResult:
        words = _text(command) if isinstance(command, str) else list(map(_text, command))
        if words == [] or not (timeout_s is None or 0 < timeout_s < 1e9):
            raise ValueError("a command needs a program, and a timeout_s must be a positive number")
        variables = {_text(name): _text(value) for name, value in (env or {}).items()}
        limit_s = timeout_s and float(timeout_s)
        result = await self._take(Run(words, _bytes(stdin), cwd and _text(cwd), variables, limit_s))
        return CommandResult(
            exit_code=result.code,
            stdout=result.stdout,
            stderr=result.stderr,
            timed_out=result.timed_out,
            seconds=result.seconds,
        )

    async def read_bytes(self, path: str) -> bytes:
        return _unless_refused(await self._take(Read(_text(path))), path).data

    async def write(self, path: str, data: str | bytes) -> None:
        _unless_refused(await self._take(Write(_text(path), _bytes(data))), path)


async def perform(step: Step, running: Running) -> Result:
    if isinstance(step, Run):
        return await _run(step, running)
    try:
        if isinstance(step, Read):
            return Result(data=await running.instance.read(step.path))
        await running.instance.write(step.path, step.data)
    except OSError as error:
        return Result(error.errno or errno.EIO, error.strerror or str(error))
    return Result()


async def _run(step: Run, running: Running) -> Result:
    settings = running.settings
    output = await running.run(
        Command(
            words=shell_words(step.command) if isinstance(step.command, str) else step.command,
            stdin=step.stdin,
            cwd=step.cwd,
            env=step.env,
            timeout_s=step.timeout_s or settings.timeout_s,
            output_bytes=settings.output_kb << 10,
        )
    )
    killed = f"\n[A process was killed, as all together held over {settings.memory_mb} MB.]"
    return Result(
        output.exit_code,
        stdout=output.stdout.decode(errors="replace"),
        stderr=output.stderr.decode(errors="replace") + killed * output.out_of_memory,
        timed_out=output.timed_out,
        seconds=round(output.seconds, 3),
    )


def _text(value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str | int | float):
        raise TypeError(f"a sandbox takes text here, not {type(value).__name__}")
    return str(text).encode(errors="replace").decode()


def _bytes(data: str | bytes) -> bytes:
    raw = data.encode(errors="replace") if isinstance(data, str) else memoryview(data).tobytes()
    if len(raw) > FILE_BYTES:
        raise OSError(errno.EFBIG, f"a sandbox takes at most {FILE_BYTES} bytes at a time")
    return raw


def _unless_refused(result: Result, path: str) -> Result:
    if result.code:
        raise OSError(result.code, result.error, str(path))
    return result
