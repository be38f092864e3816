"""Reads a history in processes of their own, so that no query can slow or end a service.

A process starts with the first query that needs it, and runs at a low priority. It is killed if its
query overruns or its caller leaves.
"""

import asyncio
import os
from collections.abc import Callable
from functools import cache
from typing import Any, Concatenate, ParamSpec, TypeVar

from rolloutd.config.services import History
from rolloutd.errors import Conflict, Error, LimitExceeded, NotFound
from rolloutd.history.reading import Reading
from rolloutd.system.helper import AsyncHelper, Ended, serve

P = ParamSpec("P")
T = TypeVar("T")

_PROCESSES = 2  # So one long search leaves a dashboard working.


class Readers:
    """`location` is None for a run that keeps no history."""

    def __init__(self, location: str | None, settings: History | None) -> None:
        self.location, self._settings = location, settings or History()
        self._helpers = [AsyncHelper(__name__) for _ in range(_PROCESSES)]
        self._turns, self._idle = asyncio.Semaphore(_PROCESSES), self._helpers.copy()

    async def ask(
        self, query: Callable[Concatenate[Reading, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """The time limit includes the wait for a process."""
        if self.location is None:
            raise NotFound("this run keeps no history: its config has `history: null`")
        try:
            async with asyncio.timeout(limit_s := self._settings.search_timeout_s), self._turns:
                helper, history = self._idle.pop(), (self.location, self._settings)
                try:
                    answer: T = await helper.call(*history, query, args, kwargs)
                finally:
                    self._idle.append(helper)
        except TimeoutError:
            raise LimitExceeded(
                f"the history gave no answer in {limit_s:g} s. Narrow the query with `where`, or "
                "raise history.search_timeout_s."
            ) from None
        except Ended as error:
            raise Conflict(str(error)) from None
        return answer

    async def aclose(self) -> None:
        await asyncio.gather(*(helper.close() for helper in self._helpers))


_reading = cache(Reading)


def _answer(location: str, settings: History, query: Any, args: Any, kwargs: Any) -> Any:
    try:
        return query(_reading(location, settings), *args, **kwargs)
    except Error as error:
        return error


if __name__ == "__main__":
    os.nice(10)
    serve(_answer)
