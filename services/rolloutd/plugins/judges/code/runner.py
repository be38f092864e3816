"""Runs the harness, each time in a new sandbox, and reads its reports.

Nothing that a program does makes this raise `Unavailable`.
"""

import asyncio
import contextlib
import importlib.util
import io
import json
import marshal
import math
import os
import signal
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from subprocess import PIPE
from typing import Any

import msgspec
from pydantic import Field, PositiveInt

from rolloutd.config.section import Seconds, Section
from rolloutd.errors import Unavailable
from rolloutd.plugins.judges.code.harness.job import Job, Limits
from rolloutd.sandbox.base import Command, Output, Spec
from rolloutd.sandbox.bubblewrap import Bubblewrap

_HARNESS = Path(__file__).with_name("harness")
_INSIDE = Path("/run/judge/harness.zip")
_MAIN = """import sys
sys.path.append(sys.argv.pop())
from harness.supervisor import main
sys.path.pop()
main()"""
_ENVIRONMENT = {
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",  # A program gets the same score each time.
    "PYTHONDONTWRITEBYTECODE": "1",
    "OMP_NUM_THREADS": "1",  # Threads count as processes, and their arenas as memory.
    "MALLOC_ARENA_MAX": "1",
}
_DISK_MB = 128
_TOTAL_S = 300  # For all of a row's tests, unless the judge has a `timeout_s`.
_PATIENT_TEST_S = 60
_SETUP_S = 30  # The harness keeps its own time. This is for one that a program has stopped.
_BUSY_NODE = 10  # How many times slower a run may be, where only the wall clock can bound it.


class Options(Section):
    sandbox: bool = True
    test_timeout_s: Seconds = 10
    memory_mb: int = Field(1024, ge=64)  # Each process's address space, and the resident sum.
    processes: PositiveInt = 16  # Threads count too.
    tolerance: float = Field(1e-6, ge=0, lt=1)  # For expected numbers that have a decimal point.


class Report(msgspec.Struct):
    """One line from the harness. It is a test's if it has an `error`, which is empty for a pass."""

    error: str | None = None
    value: Any = None
    marked: str = ""  # The test's name, if the row marks it as skipped or as failing.
    count: int | None = None  # The tests that pytest has collected.
    missing: list[str] = []  # Modules.
    lacks: str = ""  # A fixture or a file, in words.
    end: str | None = None  # Why the run has ended. It is empty if nothing went wrong.
    timed_out: bool = False
    was_killed: bool = False


@dataclass
class Run:
    tests: list[Report] = field(default_factory=list)
    count: int | None = None
    missing: list[str] = field(default_factory=list)
    lacks: str = ""
    has_begun: bool = False  # The row's own preamble has run.
    cause: str = ""  # Why the other tests did not run.
    timed_out: bool = False
    was_killed: bool = False  # It is unknown by whom.


class Runner:
    def __init__(self, options: Options, total_s: float | None, hidden: Sequence[Path]) -> None:
        self._options, self._total_s, self._hidden = options, total_s or _TOTAL_S, hidden
        self._provider = Bubblewrap() if options.sandbox else None
        self._files = {_INSIDE: compiled_harness()}

    async def open(self) -> None:
        """Raises SetupError."""
        if self._provider:
            await self._provider.open()

    async def run(self, job: Job, cases: list[Any], expected_bytes: int, *, patient: bool) -> Run:
        """Raises Unavailable. `patient` is for the row's own code, which has wider limits."""
        options, test_s, total_s = self._options, self._options.test_timeout_s, self._total_s
        if patient:
            test_s, total_s = max(_PATIENT_TEST_S, test_s), max(_TOTAL_S, total_s)
        # The program can learn this limit, so it is too coarse to tell what is expected.
        report_bytes = (4 + 8 * (expected_bytes >> 20) + len(cases) // 1000) * 2 << 20
        processes = options.processes if self._provider else None
        limits = Limits(test_s, total_s, options.memory_mb, processes, report_bytes)
        tests_s = math.inf if job.kind == "script" else (len(cases) + 1) * test_s
        folder = _INSIDE if self._provider else _HARNESS.parent
        command = Command(
            words=[sys.executable, "-s", "-P", "-c", _MAIN, str(folder)],
            stdin="".join(json.dumps(line) + "\n" for line in (limits, job, *cases)).encode(),
            env=_ENVIRONMENT,
            timeout_s=min(tests_s, total_s) + _SETUP_S,
            output_bytes=report_bytes + (1 << 20),
        )
        output = await (self._in_sandbox(command) if self._provider else _bare(command))
        return _read(output, options.memory_mb)

    async def _in_sandbox(self, command: Command) -> Output:
        assert self._provider
        input_mb = len(command.stdin) >> 20
        # The harness keeps the program's own limits. These also leave room for the harness.
        spec = Spec(
            files=self._files,
            hidden=self._hidden,
            memory_mb=self._options.memory_mb + 2 * _DISK_MB + 8 * input_mb,
            disk_mb=_DISK_MB + input_mb,
            processes=self._options.processes + 8,
        )
        instance = await self._provider.start(spec)
        try:
            return await instance.run(command)
        finally:
            await instance.stop()


@cache
def compiled_harness() -> bytes:
    """A zip file. Compiling the modules, and mounting each, would take a third of a quick run."""
    # With no source beside a module, the rest of its header is not read.
    header = importlib.util.MAGIC_NUMBER + bytes(12)
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for path in _HARNESS.glob("*.py"):
            name = f"harness/{path.name}"
            code = compile(path.read_bytes(), _INSIDE / name, "exec", dont_inherit=True, optimize=0)
            archive.writestr(zipfile.ZipInfo(f"{name}c"), header + marshal.dumps(code))
    return packed.getvalue()


async def _bare(command: Command) -> Output:
    assert command.timeout_s
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            process = await asyncio.create_subprocess_exec(
                *command.words,
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE,
                cwd=folder,
                env={**command.env, "PATH": os.defpath, "HOME": folder, "TMPDIR": folder},
                start_new_session=True,
            )
        except OSError as error:
            raise Unavailable(f"Python did not start: {error}") from None
        talking = asyncio.ensure_future(process.communicate(command.stdin))
        try:
            _, late = await asyncio.wait([talking], timeout=command.timeout_s * _BUSY_NODE)
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            streams = await talking
        status = await process.wait()
        return Output(128 - status if status < 0 else status, *streams, timed_out=bool(late))


def _read(output: Output, memory_mb: int) -> Run:
    started, *lines = output.stdout.split(b"\n")
    if started != b"{}":
        cause = output.stderr.decode(errors="replace").strip()[-300:]
        raise Unavailable(f"its harness did not start: {cause or f'status {output.exit_code}'}")
    run, last = Run(), None
    for line in lines[:-1]:
        try:
            report = msgspec.convert(json.loads(line), Report)
        except (ValueError, RecursionError, msgspec.ValidationError):
            report = Report("gave a value that cannot be read")
        run.missing += report.missing
        run.lacks = run.lacks or report.lacks
        run.has_begun |= line == b"{}"
        run.count = report.count if run.count is None else run.count
        if report.error is not None:
            run.tests.append(report)
        elif report.end is not None:
            last = last or report
    if output.out_of_memory:
        run.cause = f"held more than {memory_mb} MiB in all"
    elif last:
        run.cause, run.timed_out, run.was_killed = last.end or "", last.timed_out, last.was_killed
    elif output.timed_out:
        run.cause, run.timed_out = "ran out of time", True
    else:
        run.was_killed = output.exit_code in (128 + signal.SIGKILL, 128 + signal.SIGTERM)
        run.cause = f"ended the harness, with status {output.exit_code}"
    return run
