"""Chooses, reads and tokenizes a task's next prompts in a thread, so that no tick waits for it."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from rolloutd.buffer.datasets.source import Known, PromptSource
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import Cursor, Prompt

# Small reads let the engines start while later prompts are still being tokenized.
_PROMPTS_A_READ = 32


class ReadAhead:
    """The prompts that follow one task's stored cursor. None of this is stored.

    - The prompts are a function of the cursor, the task's `PromptTable` and the step. If any of
      those changes in another way than by `take`, what was read ahead is thrown away. So a run
      draws the same prompts however far ahead it had read, and whenever it was restarted.
    - A new call for a batch does the same, so that a changed file is noticed by that call. The
      source keeps its newest prompts, and does not tokenize them again.
    - One read runs at a time. Its error is raised only when its prompts are needed.
    """

    def __init__(self, name: str, source: PromptSource, wake: Callable[[], None]) -> None:
        self._name = name
        self._source = source
        self._wake = wake
        self._thread = ThreadPoolExecutor(1, f"draw-{name}")  # A slow draw delays nothing else.
        self._is_closed = False
        self._basis: tuple[object, ...] = ()
        self._ready: deque[Prompt] = deque()
        self._taken_to = self._read_to = Cursor()
        self._is_at_end = False
        self._is_short = False  # The last `take` gave less than it was asked for.
        self._stop = threading.Event()  # Set once the read's result is of no use.
        self.reading: asyncio.Future[tuple[list[Prompt], Cursor]] | None = None

    @property
    def is_awaited(self) -> bool:
        return self._is_short and self.reading is not None and not self.reading.done()

    def take(self, ledger: Ledger, count: int) -> tuple[list[Prompt], Cursor]:
        """Gives up to `count` prompts that are ready, and the cursor after them. It never waits."""
        table, cursor = ledger.prompts(self._name), ledger.task(self._name).cursor
        basis = (table.version, ledger.run.next_step, ledger.run.requested_at)
        if (basis, cursor) != (self._basis, self._taken_to):
            self._stop.set()
            self._ready.clear()
            self._basis, self._read_to, self._is_at_end = basis, cursor, False
        self._collect()
        prompts = [self._ready.popleft() for _ in range(min(count, len(self._ready)))]
        # Rows that were passed over after the last prompt count only if more prompts are wanted.
        self._is_short = len(prompts) < count
        self._taken_to = (None if self._is_short else prompts[-1].after) or self._read_to
        if not (self.reading or self._is_at_end) and len(self._ready) < _PROMPTS_A_READ:
            self._read(Known(table.pages, table.added, len(table.added), ledger.run.next_step))
        return prompts, self._taken_to

    def close(self) -> None:
        self._is_closed = True
        self._stop.set()
        self._thread.shutdown(wait=False)
        if self.reading:
            self.reading.cancel()

    def _collect(self) -> None:
        reading = self.reading
        if reading is None or not reading.done():
            return
        if self._stop.is_set():
            self.reading = None
        elif not (reading.exception() and self._ready):
            self.reading = None
            prompts, self._read_to = reading.result()
            self._ready += prompts
            self._is_at_end = not prompts

    def _read(self, known: Known) -> None:
        self._stop = threading.Event()
        self.reading = asyncio.get_running_loop().run_in_executor(
            self._thread, self._source.draw, self._read_to, _PROMPTS_A_READ, known, self._stop
        )
        self.reading.add_done_callback(self._finished)

    def _finished(self, reading: asyncio.Future[tuple[list[Prompt], Cursor]]) -> None:
        if not reading.cancelled():
            reading.exception()  # Asyncio would log an error that nobody has come to need.
        if self._is_short and not self._is_closed:
            self._wake()
