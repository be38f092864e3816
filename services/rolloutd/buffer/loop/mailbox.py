"""How calls reach the scheduler, and how they hear back once their change is committed."""

import asyncio
import inspect
import math
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from rolloutd.errors import Error, Unavailable
from rolloutd.system.aio import wait_for_event

T = TypeVar("T")

LATER = object()
"""A command returns this to be answered through `answer` in a later tick."""

_STOPPED = "the buffer has stopped scheduling this run"


class Mailbox:
    """The queue of commands and conditions between the calls and the scheduler.

    - Commands run inside a tick, in the order in which they came, even if their caller has left.
    - A command refuses by raising a `rolloutd.Error`, and must do so before it changes anything:
      nothing is rolled back. Any other exception ends the scheduler.
    - Answers are sent, and conditions are tested, only after the tick's commit.
    - After `close`, every call that waits or comes gets `Unavailable`.
    """

    def __init__(self) -> None:
        self._commands: deque[tuple[Callable[[], Any], asyncio.Future[Any]]] = deque()
        self._conditions: list[tuple[Callable[[], Any], asyncio.Future[Any]]] = []
        self._answers: list[tuple[asyncio.Future[Any], Any]] = []
        self._woken = asyncio.Event()
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf
        self._closed = False

    def wake(self) -> None:
        if self._closed:
            raise Unavailable(_STOPPED)
        self._woken.set()

    def wake_in(self, seconds: float) -> None:
        """A tick that begins sooner will do."""
        if seconds <= 0 or self._closed:
            self.wake()
        elif (moment := asyncio.get_running_loop().time() + seconds) < self._alarm_at - 0.002:
            self._clear_alarm()
            self._alarm = asyncio.get_running_loop().call_later(seconds, self._woken.set)
            self._alarm_at = moment

    def post(self, command: Callable[[], Any], outcome: asyncio.Future[Any]) -> None:
        self.wake()
        self._commands.append((command, outcome))

    async def apply(self, command: Callable[[], T]) -> T:
        """Runs `command` in the next tick, and returns once that is committed.

        A long command is a generator, and the event loop gets a turn between some of its steps.
        """
        outcome: asyncio.Future[T] = asyncio.Future()
        self.post(command, outcome)
        return await outcome

    async def until(self, condition: Callable[[], T | None], timeout: float) -> T | None:
        """Gives the first true value of `condition` in a committed state, or None on a timeout."""
        self.wake()
        met: asyncio.Future[T] = asyncio.Future()
        self._conditions.append((condition, met))
        try:
            async with asyncio.timeout(timeout):
                return await met
        except TimeoutError:
            return None

    def answer(self, outcome: asyncio.Future[Any], answer: Any) -> None:
        self._answers.append((outcome, answer))

    async def wait(self, timeout: float) -> None:
        await wait_for_event(self._woken, timeout)
        self._clear_alarm()

    def _clear_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm, self._alarm_at = None, math.inf

    async def run_commands(self) -> None:
        for _ in range(len(self._commands)):
            command, outcome = self._commands[0]
            result = _result_or_error(command)
            if inspect.isgenerator(result):
                for step, _ in enumerate(result):
                    if step % 200 == 0:
                        await asyncio.sleep(0)
                result = None
            # The command is queued until here, so that `close` fails it if the tick is cancelled.
            self._commands.popleft()
            if result is not LATER:
                self.answer(outcome, result)

    def send_answers(self) -> None:
        for condition, met in self._conditions:
            if not met.done() and (value := _result_or_error(condition)):
                self.answer(met, value)
        for outcome, answer in self._answers:
            if outcome.done():
                continue  # The caller has left.
            if isinstance(answer, Error):
                outcome.set_exception(answer)
            else:
                outcome.set_result(answer)
        self._answers.clear()
        self._conditions = [entry for entry in self._conditions if not entry[1].done()]

    def close(self) -> None:
        """Fails every waiting call, since the answers that are ready may not be committed."""
        self._closed = True
        waiting = [outcome for outcome, _ in self._answers]
        waiting += [outcome for _, outcome in (*self._commands, *self._conditions)]
        self._answers = [(outcome, Unavailable(_STOPPED)) for outcome in waiting]
        self._conditions = []
        self.send_answers()


def _result_or_error(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Error as refusal:
        return refusal
