"""Runs a command, and ends its whole process group when standard input closes.

The parent holds the other end of that pipe, so even a parent killed by SIGKILL leaves no orphans.
This file runs as a script, and imports only the standard library so that it starts fast.

    python tether.py GRACE_SECONDS COMMAND...
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading


def main(grace_s: float, command: list[str]) -> int:
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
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
        os.read(0, 1)
        stop()

    signal.signal(signal.SIGTERM, stop)
    threading.Thread(target=stop_at_end_of_input, daemon=True).start()
    status = child.wait()
    signal_group(signal.SIGKILL)  # Whatever the command left behind.
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]), sys.argv[2:]))
