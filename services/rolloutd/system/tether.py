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
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
_ORPHANS_END_S = 10  # A process that is stuck in a driver cannot be killed.


def main(grace_s: float, command: list[str]) -> int:
    shares_input = command[0] == "--share-input"
    command = command[shares_input:]
    if sys.platform == "linux":  # Orphans become this process's children, whatever their session.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    early_signals = []  # SIGTERM must not end this process once the command may be running.
    signal.signal(signal.SIGTERM, lambda number, _: early_signals.append(number))
    try:
        stdin = None if shares_input else subprocess.DEVNULL
        child = subprocess.Popen(command, stdin=stdin, process_group=0)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127

    def signal_group(number: int) -> None:
        with contextlib.suppress(ProcessLookupError):  # Already gone, as wanted.
            os.killpg(child.pid, number)

    def stop(*_: object) -> None:
        signal_group(signal.SIGTERM)
        killer = threading.Timer(grace_s, signal_group, [signal.SIGKILL])
        killer.daemon = True
        killer.start()

    def stop_at_end_of_input() -> None:
        if shares_input:
            watch = select.poll()
            watch.register(0, select.POLLHUP)
            watch.poll()
        else:
            os.read(0, 1)
        stop()

    signal.signal(signal.SIGTERM, stop)
    if early_signals:
        stop()
    threading.Thread(target=stop_at_end_of_input, daemon=True).start()
    while (ended := os.wait())[0] != child.pid:
        pass  # An orphan has ended.
    status = child.returncode = os.waitstatus_to_exitcode(ended[1])
    signal_group(signal.SIGKILL)  # Whatever the command left behind.
    _end_orphans()
    return status if status >= 0 else 128 - status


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
