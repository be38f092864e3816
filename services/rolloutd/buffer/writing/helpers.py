"""Processes that share the writing process's work. They change nothing, so any may die at any time.

They are in its process group, so its tether ends them with it. A pool of `multiprocessing` would
leave its named semaphores behind then.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from rolloutd.errors import Error, brief
from rolloutd.system.helper import Helper, serve

A = TypeVar("A")
T = TypeVar("T")


def attempt(function: Callable[..., T], *arguments: Any) -> T | OSError:
    """Gives the failures that a later try may not meet, and raises any others."""
    try:
        return function(*arguments)
    except (OSError, pa.ArrowException, Error) as error:
        return OSError(brief(error))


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
        helper = getattr(self._of_thread, "helper", None)
        if helper is None or helper.process.poll() is not None:
            helper = self._of_thread.helper = Helper(__name__)
        helper.send(function, argument)
        result: T = helper.receive()
        return result


if __name__ == "__main__":
    os.nice(10)  # The leader's loop comes first.
    serve(attempt)
