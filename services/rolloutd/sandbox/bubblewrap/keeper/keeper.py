"""Holds one sandbox open, serves its requests, and keeps it within its memory."""

import contextlib
import mmap
import os
import select
import socket
import time
from functools import partial
from pathlib import Path

from . import commands, files, linux, processes, tools, wire
from .namespaces import Namespaces, Plan

_MEMORY_CHECK_S = 0.2
_BACKLOG = 1024


def keep(plan: Plan, first: socket.socket, control: socket.socket) -> None:
    """Each message on `control` holds a request's socket. The sandbox ends when it closes."""
    linux.set_name(b"sandbox-keeper")
    try:
        # If the node runs out of memory, Linux is to end a sandbox, and never the service.
        Path("/proc/self/oom_score_adj").write_text("1000")
        sandbox = Namespaces(plan)
    except OSError as error:
        return wire.refuse(first, error)
    plan["files"].clear()
    wire.reply(first, os.getpid())
    _serve(sandbox, control)
    os.close(sandbox.tether)
    with control, contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


def _serve(sandbox: Namespaces, control: socket.socket) -> None:
    handlers: set[int] = set()
    memory_kills = mmap.mmap(-1, 1)  # The handlers share it.
    check_at: float | None = None  # An idle sandbox costs no wake-ups.
    while True:
        wait_s = check_at and max(0, check_at - time.monotonic())
        ready = select.select([control.fileno(), sandbox.pulse], [], [], wait_s)[0]
        if sandbox.pulse in ready:
            return
        if ready:
            if not (descriptors := socket.recv_fds(control, 1, 2)[1]):
                return
            handlers.add(wire.fork(partial(_handle, sandbox, control, memory_kills, *descriptors)))
            for descriptor in descriptors:
                os.close(descriptor)
            check_at = check_at or time.monotonic() + _MEMORY_CHECK_S
        while ended := os.waitpid(-1, os.WNOHANG)[0]:
            handlers.discard(ended)
        if check_at and time.monotonic() >= check_at:
            running = processes.usage()
            for pid in processes.over_the_limit(running, sandbox.plan["memory_mb"] << 20):
                memory_kills[0] = (memory_kills[0] + 1) % 256
                processes.kill(pid)
            check_at = time.monotonic() + _MEMORY_CHECK_S if running or handlers else None


def _handle(
    sandbox: Namespaces,
    control: socket.socket,
    memory_kills: mmap.mmap,
    descriptor: int,
    stream: int | None = None,
) -> None:
    linux.set_name(b"sandbox-handler")
    control.close()
    os.close(sandbox.tether)
    connection = socket.socket(fileno=descriptor)
    operation, *arguments = wire.receive(connection)
    if operation == "run":
        return commands.run(sandbox, arguments[0], connection, stream, memory_kills)
    value: object = None
    descriptors = []
    try:
        match operation:
            case "read":
                sandbox.enter("mnt", "user")
                value = files.read(*arguments)
            case "write":
                sandbox.enter("mnt", "user")
                files.write(*arguments)
            case "replace":
                files.replace(sandbox, *arguments)
            case "folder":
                sandbox.enter("mnt", "user")
                descriptors = [os.open(arguments[0], os.O_RDONLY | os.O_DIRECTORY)]
            case "remember_tools":
                tools.remember(sandbox)
            case "restore_tools":
                value = tools.restore(sandbox, *arguments)
            case "listen":
                sandbox.enter("net")
                descriptors = [_listen(*arguments)]
            case "end_processes":
                sandbox.enter("pid")
                processes.kill_all()
    except OSError as error:
        return wire.refuse(connection, error) if sandbox.is_alive else None
    except (ValueError, RecursionError) as error:  # A path with a NUL, or too many parts.
        return wire.refuse(connection, OSError(str(error)))
    return wire.reply(connection, value, descriptors) if sandbox.is_alive else None


def _listen(port: int) -> int:
    listener = socket.socket()
    listener.bind((b"127.0.0.1", port))
    listener.listen(_BACKLOG)
    return listener.detach()
