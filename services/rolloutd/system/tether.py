"""Runs a command, and ends it and all that it started when standard input closes.

The parent holds the other end of that pipe, so even a parent killed by SIGKILL leaves no orphans.
This file runs as a script, and imports only the standard library so that it starts fast.

    python tether.py GRACE_SECONDS [--share-input] COMMAND...

With `--share-input`, the command reads what the parent writes to that pipe.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
_ORPHANS_END_S = 10  # A process that is stuck in a driver cannot be killed.


class Tether:
    """Make it before the child starts, so that no signal ends this process and leaves the child."""

    def __init__(self, grace_s: float) -> None:
        self._grace_s, self._is_stopped = grace_s, False
        if sys.platform == "linux":  # Orphans become its children, whatever their session.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_stopped", True))

    def hold(self, pid: int, until: Callable[[], object]) -> int:
        """Stops the child, which leads a process group, once `until` returns. Gives its status."""

        def signal_group(number: int) -> None:
            with contextlib.suppress(ProcessLookupError):  # Already gone, as wanted.
                os.killpg(pid, number)

        def stop(*_: object) -> None:
            signal_group(signal.SIGTERM)
            killer = threading.Timer(self._grace_s, signal_group, [signal.SIGKILL])
            killer.daemon = True
            killer.start()

        def stop_in_time() -> None:
            until()
            stop()

        signal.signal(signal.SIGTERM, stop)
        if self._is_stopped:
            stop()
        threading.Thread(target=stop_in_time, daemon=True).start()
        while (ended := os.wait())[0] != pid:
            pass  # An orphan has ended.
        signal_group(signal.SIGKILL)  # Whatever the command left behind.
        _end_orphans()
        status = os.waitstatus_to_exitcode(ended[1])
        return status if status >= 0 else 128 - status


def main(grace_s: float, command: list[str]) -> int:
    shares_input = command[0] == "--share-input"
    command, tether = command[shares_input:], Tether(grace_s)
    try:
        stdin = None if shares_input else subprocess.DEVNULL
        child = subprocess.Popen(command, stdin=stdin, process_group=0)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    watch = select.poll()
    watch.register(0, select.POLLHUP)
    child.returncode = tether.hold(child.pid, watch.poll if shares_input else lambda: os.read(0, 1))
    return child.returncode


def _end_orphans() -> None:
    """Each that ends hands its own children to this process, until none is left."""
    deadline = time.monotonic() + _ORPHANS_END_S
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            for process in Path("/proc").glob("[0-9]*"):
                with contextlib.suppress(OSError, IndexError):  # It has just ended.
                    parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[1]
                    if int(parent) == os.getpid():
                        os.kill(int(process.name), signal.SIGKILL)
            time.sleep(0.005)
        print("some processes that the command started could not be ended", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]), sys.argv[2:]))
