"""The harness's first process. It runs none of the model's code, and prints a line for each report.

Its first line says that it has started, and its last why it ended.
"""

import gc
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from .child import ADOPTS_ORPHANS, DUMPABLE, Child, Killed, set_option
from .job import Call, Frame, Job, Limits, Reply, Script, brief
from .meter import Meter, Overrun
from .program import run_as_script, run_calls

_TOO_MUCH = "gave far more output than the tests expect"


class _Supervisor:
    def __init__(self, limits: Limits) -> None:
        self._limits, self._meter, self._room = limits, Meter(limits), limits.report_bytes
        self._wake, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def run_inputs(self, code: str, inputs: Iterator[str]) -> str:
        for given in inputs:
            self._meter.start_test()
            with self._child(lambda _: run_as_script(code), given) as child:
                list(child.replies())
                error = child.failure()
                report = {"error": error, "value": None if error else child.output()}
            self._pass_on(json.dumps(report).encode())
        return ""

    def run_once(self, main: Callable[[Reply], int]) -> str:
        with self._child(main) as child:
            for line in child.replies():
                self._meter.start_test()
                self._pass_on(line)
            return child.failure()

    def _child(self, main: Callable[[Reply], int], stdin: str = "") -> Child:
        return Child(main, stdin, self._limits, self._meter, self._wake)

    def _pass_on(self, line: bytes) -> None:
        if len(line) > self._room:
            line = json.dumps({"error": _TOO_MUCH}).encode()
        self._room -= len(line)
        if self._room < 0:
            raise Overrun(_TOO_MUCH)
        _write(line)


def _write(line: bytes) -> None:
    sys.stdout.buffer.write(line + b"\n")
    sys.stdout.buffer.flush()


def _run_script(job: Job, script: Script, reply: Reply) -> int:
    gc.disable()  # It would find nothing among the modules.
    from .under_pytest import run  # pytest is slow to import, and other tests do without it.

    gc.freeze()
    gc.enable()
    return run(job, script, reply)


def _run(lines: Iterator[Any]) -> str:
    supervisor, (kind, code, frame) = _Supervisor(Limits(*next(lines))), next(lines)
    job = Job(kind, code, Frame(*frame))
    if job.kind == "inputs":
        return supervisor.run_inputs(job.code, lines)
    if job.kind == "calls":
        return supervisor.run_once(partial(run_calls, job, [Call(*call) for call in lines]))
    return supervisor.run_once(partial(_run_script, job, Script(*next(lines))))


def main() -> None:
    sys.set_int_max_str_digits(0)
    # The program has the same user, and must not reach our memory or pipes.
    set_option(DUMPABLE, 0)
    set_option(ADOPTS_ORPHANS, 1)
    _write(b"{}")
    last: dict[str, Any]
    try:
        last = {"end": _run(map(json.loads, sys.stdin.buffer))}
    except Overrun as overrun:
        last = {"end": str(overrun), "timed_out": overrun.is_late}
    except Killed:
        last = {"end": "was killed", "was_killed": True}
    except OSError as error:  # As when the program has filled its folder.
        last = {"end": f"broke off the tests with {brief(error)}"}
    _write(json.dumps(last).encode())
    os._exit(0)
