"""Runs one command in the sandbox, in a handler."""

import contextlib
import errno
import mmap
import os
import resource
import select
import signal
import socket
import subprocess
import time
from typing import TypedDict

from . import linux, processes, wire
from .namespaces import Namespaces

_TICK_S = 0.1
_READ_BYTES = 1 << 20  # All that a pipe can hold.
_OPEN_FILES = 4096
_NICENESS = 5  # The service and its engines come first.


class RunRequest(TypedDict):
    words: list[str]
    stdin: bytes
    cwd: str
    env: dict[str, str]
    timeout_s: float | None
    output_bytes: int


class _Kept:
    """The start and the end of a stream."""

    def __init__(self, limit: int) -> None:
        self._limit, self._data, self._left_out = limit, bytearray(), 0

    def add(self, data: bytes) -> None:
        self._data += data
        if (over := len(self._data) - self._limit) > 0:
            del self._data[self._limit // 2 : self._limit // 2 + over]
            self._left_out += over

    def __bytes__(self) -> bytes:
        gap = b"\n[%d bytes left out]\n" % self._left_out if self._left_out else b""
        return bytes(self._data[: self._limit // 2] + gap + self._data[self._limit // 2 :])


def run(
    sandbox: Namespaces,
    request: RunRequest,
    connection: socket.socket,
    stream: int | None,
    memory_kills: mmap.mmap,
) -> None:
    """`stream` takes the place of stdin and stdout. The keeper counts in `memory_kills`."""
    sandbox.enter("net", "ipc", "uts", "mnt", "pid", "user")
    linux.limit_privileges()
    ours, linuxs = memory_kills[0], processes.kills_by_linux()
    (out, out_end), (err, err_end) = os.pipe(), os.pipe()
    try:
        child = _start(request, sandbox.plan["processes"], stream, out_end, err_end)
    except (OSError, ValueError) as error:
        code = 127 if getattr(error, "errno", None) == errno.ENOENT else 126
        if sandbox.is_alive:
            wire.reply(connection, (code, b"", f"{error}\n".encode(errors="replace"), False, False))
        return
    for descriptor in filter(None, (out_end, err_end, stream)):
        os.close(descriptor)
    kept = {out: _Kept(request["output_bytes"]), err: _Kept(request["output_bytes"])}
    open_pipes = set(kept)
    clock = processes.Clock()
    timed_out = _wait(child, connection, kept, open_pipes, clock, request["timeout_s"])
    status = child.wait()
    clock.advance()
    _read(open_pipes, kept, 0)
    code, is_ours = status if status >= 0 else 128 - status, memory_kills[0] != ours
    is_linuxs = code != 0 and not timed_out and processes.kills_by_linux() != linuxs
    with connection, contextlib.suppress(ConnectionError):
        if sandbox.is_alive and not (is_linuxs and code == 128 + signal.SIGKILL):
            streams = map(bytes, kept.values())
            wire.reply(connection, (code, *streams, timed_out, is_ours, clock.elapsed_s))
    while open_pipes:  # A server in the background would die of writing to a closed pipe.
        _read(open_pipes, {}, None)


def _start(
    request: RunRequest, most_processes: int, stream: int | None, stdout: int, stderr: int
) -> subprocess.Popen[bytes]:
    def confine() -> None:
        os.nice(_NICENESS)
        for kind, limit in (
            (resource.RLIMIT_NPROC, most_processes + 1),  # This handler counts too.
            (resource.RLIMIT_NOFILE, _OPEN_FILES),
            (resource.RLIMIT_CORE, 0),
        ):
            hard = resource.getrlimit(kind)[1]
            resource.setrlimit(kind, (limit if hard < 0 else min(limit, hard),) * 2)

    with os.fdopen(os.memfd_create("stdin"), "w+b") as stdin:
        stdin.write(request["stdin"])
        stdin.seek(0)
        return subprocess.Popen(
            request["words"],
            stdin=stream or stdin,
            stdout=stream or stdout,
            stderr=stderr,
            cwd=request["cwd"],
            env=request["env"],
            start_new_session=True,
            preexec_fn=confine,
        )


def _wait(
    child: subprocess.Popen[bytes],
    caller: socket.socket,
    kept: dict[int, _Kept],
    open_pipes: set[int],
    clock: processes.Clock,
    timeout_s: float | None,
) -> bool:
    """Until the child ends, or must: its caller has left, or its time is up. Gives the latter."""
    ended = os.pidfd_open(child.pid)
    tick_at = time.monotonic() + _TICK_S
    while True:
        wait_s = None if timeout_s is None else max(0, tick_at - time.monotonic())
        ready = _read(open_pipes, kept, wait_s, ended, caller.fileno())
        if ended in ready:
            return False
        if timeout_s is not None and time.monotonic() >= tick_at:
            clock.advance()
            tick_at = time.monotonic() + _TICK_S
        is_late = timeout_s is not None and clock.elapsed_s >= timeout_s
        if is_late or caller.fileno() in ready:
            os.killpg(child.pid, signal.SIGKILL)
            return is_late


def _read(
    open_pipes: set[int], kept: dict[int, _Kept], wait_s: float | None, *others: int
) -> list[int]:
    """Reads once from each pipe that has something. Gives all that was ready."""
    ready = select.select([*open_pipes, *others], [], [], wait_s)[0]
    for pipe in open_pipes.intersection(ready):
        if not (data := os.read(pipe, _READ_BYTES)):
            open_pipes.remove(pipe)
        elif pipe in kept:
            kept[pipe].add(data)
    return ready
