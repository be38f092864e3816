"""Processes that share the writing process's work. They change nothing, so any may die at any time.

They are in its process group, so its tether ends them with it. A pool of `multiprocessing` would
leave its named semaphores behind then. Only this module's two ends ever write to the pipes.
"""

import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from subprocess import PIPE, Popen
from typing import TypeVar

import pyarrow as pa

from rolloutd.errors import Error, brief

A = TypeVar("A")
T = TypeVar("T")

FAILURES = OSError, pa.ArrowException, Error
"""Those that a later try may not meet."""


class Helpers:
    """A helper starts only when work finds all the others busy."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._threads = ThreadPoolExecutor(most)
        self._of_thread = threading.local()

    def map(self, function: Callable[[A], T], arguments: Sequence[A]) -> Iterator[T]:
        """Gives the results in order. Raises OSError."""
        if min(len(arguments), self._most) <= 1:
            return map(function, arguments)
        return self._threads.map(partial(self._call, function), arguments)

    def _call(self, function: Callable[[A], T], argument: A) -> T:
        process = getattr(self._of_thread, "process", None)
        if process is None or process.poll() is not None:
            command = sys.executable, "-P", "-m", __name__
            process = self._of_thread.process = Popen(command, stdin=PIPE, stdout=PIPE)
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            pickle.dump((function, argument), process.stdin)
            process.stdin.flush()
            result: T | OSError = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            process.kill()
            raise OSError(f"a helper of the writer ended with status {process.wait()}") from None
        if isinstance(result, OSError):
            raise result
        return result


def _serve() -> None:
    os.nice(10)  # The leader's loop comes first.
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not pass for a result.
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, argument = pickle.load(sys.stdin.buffer)
        try:
            result = function(argument)
        except FAILURES as error:
            result = OSError(brief(error))
        pickle.dump(result, results)
        results.flush()
    os._exit(0)  # The connections need no goodbye.


if __name__ == "__main__":
    _serve()
