"""The sandbox's first process. It runs the tests, and prints a line of JSON for each.

Its input is a line with the Job, and then a line with the tests or one for each pair's input.
"""

import builtins
import ctypes
import hashlib
import json
import os
import resource
import signal
import sys
import time
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

from .program import MODULE, Job, Program, limit, run_as_script
from .remote import CannotSend, Connection, Raised

_PR_SET_DUMPABLE = 4


def digest(output: bytes) -> str:
    """It ignores how much white space is in a line, and any that is around the whole output."""
    lines = (b" ".join(line.split()) for line in output.strip().splitlines())
    return hashlib.sha256(b"\n".join(lines)).hexdigest()


class _Tester:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._deadline = time.monotonic() + job.timeout_s
        self._reports = os.fdopen(os.dup(1), "w")
        self._program: Program | None = None
        for number in 1, 2:  # The tests may print.
            os.dup2(os.open(os.devnull, os.O_WRONLY), number)
        signal.signal(signal.SIGALRM, lambda *_: self.stop(error="ran out of time", timed_out=True))

    def report(self, **fields: Any) -> None:
        print(json.dumps(fields), file=self._reports, flush=True)

    def stop(self, **last_report: Any) -> NoReturn:
        """It raises nothing, since a test could catch that."""
        try:
            if self._program:
                self._program.kill()
            if last_report:
                self.report(**last_report)
        finally:
            os._exit(0)

    def run_pairs(self, inputs: Iterator[str]) -> None:
        for given in inputs:
            self._start_clock()
            self._program = Program(self._job, partial(run_as_script, self._job), given)
            error, output = self._program.wait(), self._program.output()
            start = output[:100].decode(errors="replace")
            self.report(error=error, digest=digest(output), output=start)

    def run_tests(self, lines: Iterator[dict[str, Any]]) -> None:
        self._start_clock()
        connection = Connection(self._job, lambda cause: self.stop(error=cause))
        self._program, tests = connection.program, next(lines)
        scope = self._scope(connection, tests["names"], tests["modules"])
        if error := self._run(tests["setup"], scope):
            self.stop(error=error)
        for case in tests["cases"]:
            self._start_clock()
            self.report(error=self._run(case, scope))

    def _scope(
        self, connection: Connection, names: list[str], modules: list[str]
    ) -> dict[str, Any]:
        """The tests' globals: the prompt's own code, and the names that the program must give."""
        main = sys.modules["__main__"] = ModuleType("__main__")
        scope = vars(main)
        for source in (*(f"import {name}" for name in modules), self._job.stub):
            self._run(source, scope)
        connection.shared_names, defined = set(scope), connection.names()
        solution = sys.modules[MODULE] = ModuleType(MODULE)
        vars(solution).update(__getattr__=partial(getattr, connection.module), __all__=[])
        for name in names:
            if name in defined:
                scope[name] = getattr(connection.module, name)
            elif hasattr(builtins, name):  # Python's own function must not pass for the program's.
                self.stop(error=f"does not define {name}")
        return scope

    def _run(self, source: str, scope: dict[str, Any]) -> str:
        try:
            exec(compile(source, "tests.py", "exec"), scope)
        except SystemExit as error:  # As from unittest.main(). A program cannot raise it here.
            return "failed the tests" if error.code else ""
        except CannotSend as error:
            self.stop(fault=str(error))
        except Exception as error:  # noqa: BLE001 - the test has failed
            if isinstance(error, ModuleNotFoundError) and not isinstance(error, Raised):
                self.stop(fault=f"need the module {error.name}, which is not installed")
            return f"{type(error).__name__}: {error!s:.200}".removesuffix(": ")
        return ""

    def _start_clock(self) -> None:
        left_s = min(self._job.test_timeout_s, self._deadline - time.monotonic())
        signal.setitimer(signal.ITIMER_REAL, max(left_s, 1e-3))


def main() -> None:
    # Nothing is read ahead, since a fork would find it in its memory.
    job = Job(**json.loads(os.fdopen(0, "rb", buffering=0, closefd=False).readline()))
    lines = map(json.loads, os.fdopen(0, "rb", closefd=False))
    sys.set_int_max_str_digits(0)
    limit(resource.RLIMIT_CORE, 0)
    if sys.platform == "linux":
        limit(resource.RLIMIT_AS, job.memory_bytes)
        # This keeps the program, which has the same user, from tracing the tester.
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, *map(ctypes.c_ulong, (0, 0, 0, 0)))
    tester = _Tester(job)
    tester.report(started=True)
    try:
        (tester.run_pairs if job.has_pairs else tester.run_tests)(lines)
    except BaseException as error:  # noqa: BLE001 - as when the program has filled its folder
        tester.stop(error=f"broke off the tests with {error!r:.200}")
    tester.stop()
