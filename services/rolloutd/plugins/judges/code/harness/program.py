"""The program's process. Nothing here is trusted once the model's code has begun."""

import atexit
import contextlib
import math
import os
import resource
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import IO

OUTPUT_BYTES = 16 << 20  # For each file that a program writes, and each value that it returns.
_OPEN_FILES = 128  # The buffers of pipes and sockets are memory that no other limit counts.
MODULE = "solution"  # Tests may import the program by this name.


@dataclass
class Job:
    """All that a program's process may know."""

    code: str
    stub: str  # The prompt's own code, which runs first.
    has_pairs: bool
    memory_bytes: int
    processes: int | None  # None outside a sandbox, where the limit would count the user's own.
    test_timeout_s: float
    timeout_s: float


class Program:
    """A child of the tester, with files as its standard streams."""

    def __init__(
        self, job: Job, main: Callable[[], int], stdin: str = "", keep_fds: Sequence[int] = ()
    ) -> None:
        self._output, self._errors, given = (tempfile.TemporaryFile() for _ in range(3))  # noqa: SIM115
        with given:
            given.write(stdin.encode(errors="replace"))
            given.seek(0)
            self._pid = os.fork()
            if self._pid == 0:
                status = 1
                try:
                    _confine(job, (given, self._output, self._errors), keep_fds)
                    status = main()
                except BaseException:  # noqa: BLE001 - the tester reads the last line
                    traceback.print_exc()
                finally:
                    os._exit(status)

    def wait(self) -> str:
        """Says how the program ended, unless that was with status 0."""
        status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        self.kill()
        with self._errors:
            self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - 1000))
            last_line = self._errors.read(1000).decode(errors="replace").strip().rpartition("\n")[2]
        if status == -signal.SIGXFSZ:
            return f"wrote more than {OUTPUT_BYTES >> 20} MiB"
        return f"ended with status {status}: {last_line}" if status else ""

    def output(self) -> bytes:
        with self._output:
            self._output.seek(0)
            return self._output.read(OUTPUT_BYTES)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # All have ended.
            os.killpg(self._pid, signal.SIGKILL)


def _confine(job: Job, streams: Sequence[IO[bytes]], keep_fds: Sequence[int]) -> None:
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream.fileno(), number)
    for number in set(range(3, 64)) - {*keep_fds}:
        os.closerange(number, number + 1)
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)  # type: ignore[misc]
    for number in signal.SIGXFSZ, signal.SIGALRM:
        signal.signal(number, signal.SIG_DFL)
    limit(resource.RLIMIT_FSIZE, OUTPUT_BYTES)
    limit(resource.RLIMIT_NOFILE, _OPEN_FILES)
    limit(resource.RLIMIT_CPU, math.ceil(job.timeout_s) + 1)
    if job.processes:
        limit(resource.RLIMIT_NPROC, job.processes + 1)  # The tester counts too.


def limit(kind: int, most: int) -> None:
    _, hard = resource.getrlimit(kind)
    most = most if hard == resource.RLIM_INFINITY else min(most, hard)
    resource.setrlimit(kind, (most, most))


def load(job: Job, name: str) -> ModuleType:
    module = sys.modules["__main__"] = sys.modules[name] = ModuleType(name)
    for source in job.stub, job.code:
        exec(compile(source, f"{MODULE}.py", "exec"), vars(module))
    return module


def run_as_script(job: Job) -> int:
    """Ends as the interpreter would. Gives the exit status."""
    status = 0
    try:
        load(job, "__main__")
    except SystemExit as error:
        status = int(error.code not in (None, 0))
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()
    atexit._run_exitfuncs()
    sys.modules["__main__"].__dict__.clear()  # This flushes the files that the program opened.
    for stream in filter(None, (sys.stdout, sys.__stdout__)):
        with contextlib.suppress(ValueError):  # The program has closed it.
            stream.flush()
    return status
