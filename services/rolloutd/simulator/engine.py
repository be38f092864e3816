"""The simulated scheduler: a queue, a running batch, a prefix cache and a clock.

Time is computed, not slept through. Whenever someone looks, `advance` plays the decode steps that
fit in the time that has passed, at a constant cost for each step.
"""

import asyncio
import itertools
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rolloutd.simulator.cache import Node, PrefixCache
from rolloutd.simulator.clock import Clock
from rolloutd.simulator.model import Continuation, Ids, Model, SamplingParams
from rolloutd.simulator.settings import Settings
from rolloutd.system.aio import run_together, wait_for_event

ABORTED = {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
ABORTED_IN_QUEUE = {"type": "abort", "message": "Abort in waiting queue"}

_LONGEST_SLEEP_S = 0.05
_STREAM_CHECK_S = 0.125
_SAMPLE_EVERY_S = 0.25  # Simulated.
_SAMPLES_KEPT = 100_000
_HEADROOM = 64  # Tokens for each running request, or an admission would soon force a retraction.


@dataclass(eq=False)
class Sequence:
    rid: str
    input_ids: Ids
    params: SamplingParams
    seed: int
    adapter: str | None = None
    cache_salt: str = ""
    hold_at: int | None = None
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    spans: list[dict[str, Any]] = field(default_factory=list)
    cached_tokens: int | None = None  # None until it has run.
    finish_reason: dict[str, Any] | None = None
    finished: asyncio.Event = field(default_factory=asyncio.Event)
    news: asyncio.Event = field(default_factory=asyncio.Event)  # For a stream to look again.

    @property
    def length(self) -> int:
        return len(self.input_ids) + len(self.ids)


@dataclass
class _Run:
    """What a running sequence will write, and how much of that it has been given."""

    plan: Continuation
    first_step: int
    last_step: int
    cached: Node  # Where the context that it started from ends. It holds a lock on that.
    given: int = 0


class Engine:
    def __init__(self, settings: Settings, model: Model) -> None:
        self.weights = settings.model_path
        self.adapters: dict[str, str] = {}  # Each one's path, by its name.
        self.version = "default"
        self.slowdown = 1.0
        self.waiting: deque[Sequence] = deque()
        self.held: list[Sequence] = []  # Stopped by a fault. They still count as running.
        self.generated_tokens = self.input_tokens = self.cached_tokens = 0
        self.busy_s = 0.0
        self.clock = Clock(settings.speedup, settings.real_time_s)
        self.samples: deque[tuple[float, int]] = deque(maxlen=_SAMPLES_KEPT)  # Time, running.
        self._settings = settings
        self._model = model
        self._running: dict[Sequence, _Run] = {}
        self._ends: defaultdict[int, list[Sequence]] = defaultdict(list)
        self._cache = PrefixCache()
        self._context_tokens = 0  # What a decode step reads: a shared prefix counts each time.
        self._decoded_tokens = 0  # Of the running sequences. They enter the cache when these stop.
        self._short_of_memory = False  # For the head of the queue, until a sequence leaves.
        self._step = 0
        self._played = self._sampled_at = 0.0  # Simulated time, up to which steps are played.
        self._wake = asyncio.Event()

    @property
    def running(self) -> list[Sequence]:
        return [*self._running, *self.held]

    @property
    def busy(self) -> bool:
        return bool(self._running or self.held or self.waiting)

    @property
    def used_tokens(self) -> int:
        """The memory that cannot be evicted."""
        return self._cache.locked_tokens + self._decoded_tokens

    def weights_with(self, adapter: str | None) -> str:
        """What decides the tokens of a request that names this adapter."""
        path = self.adapters.get(adapter or "")
        return f"{self.weights} + {path}" if path and self.weights != "garbage" else self.weights

    async def run(self) -> None:
        await run_together(self._keep_time(), self._wake_streams())

    async def _wake_streams(self) -> None:
        """Events are merged under a speedup, as its client gets no more CPU than usual."""
        while True:
            await asyncio.sleep(min(1, _STREAM_CHECK_S * self._settings.speedup))
            self.advance()
            for sequence in self.running:
                sequence.news.set()

    async def _keep_time(self) -> None:
        while True:
            self.advance()
            sleep_s = _LONGEST_SLEEP_S
            if self._running:
                due = self._played + (min(self._ends) - self._step) * self._step_cost()
                sleep_s = min(
                    sleep_s, max(0.001, (due - self.clock.now()) / self._settings.speedup)
                )
            await wait_for_event(self._wake, sleep_s)

    def add(self, sequence: Sequence) -> None:
        self.advance()
        self.waiting.append(sequence)
        self.clock.set_busy(True)
        self._admit()
        self._wake.set()

    def advance(self) -> None:
        now = self.clock.now()
        self._admit()
        while self._running and self._played + self._step_cost() <= now:
            self._spend(self._step_cost())
            self._step += 1
            self._context_tokens += len(self._running)
            self._decoded_tokens += len(self._running)
            self.generated_tokens += len(self._running)
            for sequence in list(self._ends.get(self._step, ())):
                self._reach_end(sequence)
            while self.used_tokens > self._settings.max_total_tokens and len(self._running) > 1:
                self._retract(next(reversed(self._running)))
            self._evict()
            self._admit()
        if not self._running:
            self._played = max(self._played, now)
            self._sample(0)

    def catch_up(self, sequence: Sequence) -> None:
        """Gives a sequence the tokens that it has decoded so far."""
        if (run := self._running.get(sequence)) and (
            count := self._step - run.first_step
        ) > run.given:
            if not sequence.spans or sequence.spans[-1]["version"] != self.version:
                sequence.spans.append({"version": self.version, "start": len(sequence.ids)})
            sequence.ids += run.plan.ids[run.given : count].tolist()
            sequence.logprobs += run.plan.logprobs[run.given : count].tolist()
            sequence.spans[-1]["end"], run.given = len(sequence.ids), count

    def abort(self, sequence: Sequence) -> None:
        if sequence in self._running:
            self._stop_running(sequence)
            self._finish(sequence, ABORTED)
        elif sequence in self.held:
            self.held.remove(sequence)
            self._finish(sequence, ABORTED)
        elif not sequence.finished.is_set():
            if sequence in self.waiting:
                self.waiting.remove(sequence)
                self._short_of_memory = False
            self._finish(sequence, ABORTED_IN_QUEUE)

    def _retract(self, sequence: Sequence) -> None:
        """Frees a running sequence's memory, and puts it at the head of the queue."""
        self._stop_running(sequence, keep_output=False)
        self.waiting.appendleft(sequence)

    def release_held(self) -> None:
        for sequence in [s for s in self._running if s.hold_at is not None]:  # Not yet at its hold.
            self._stop_running(sequence)
            self.held.append(sequence)
        for sequence in itertools.chain(self.held, self.waiting):
            sequence.hold_at = None
        self.waiting.extend(self.held)
        self.held.clear()

    def relabel(self, version: str) -> None:
        for sequence in self._running:
            self.catch_up(sequence)
        self.version = version

    def flush_cache(self) -> None:
        self._cache.shrink_to(0)

    def _admit(self) -> None:
        settings = self._settings
        while self.waiting and not self._short_of_memory:
            if len(self._running) + len(self.held) >= settings.max_running_requests:
                return
            sequence = self.waiting[0]
            context = np.concatenate([sequence.input_ids, np.array(sequence.ids, dtype=np.int64)])
            # The last token is always computed, as the first new one is sampled from it.
            found, cached = self._cache.match((sequence.adapter, sequence.cache_salt), context[:-1])
            shared = sum(node.tokens for node in found.path() if node.locks)
            needed = self.used_tokens + len(context) - shared + _HEADROOM * len(self._running)
            if self._running and needed > settings.max_total_tokens:
                self._short_of_memory = True
                return
            self._start(self.waiting.popleft(), context, found, cached)

    def _start(self, sequence: Sequence, context: Ids, found: Node, cached: int) -> None:
        self._cache.lock(found)
        end = self._cache.insert(found, context[cached:])
        self._evict()
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
            self.input_tokens += len(context)
            self.cached_tokens += cached
        self._spend((len(context) - cached) * self._settings.prefill_s_per_token)

        written, weights = len(sequence.ids), self.weights_with(sequence.adapter)
        plan = self._model.write(context, written, sequence.params, sequence.seed, weights)
        steps = len(plan.ids)
        if sequence.hold_at is not None:
            steps = min(steps, sequence.hold_at - written)
        self._running[sequence] = _Run(plan, self._step, self._step + steps, end)
        self._ends[self._step + steps].append(sequence)
        self._context_tokens += len(context)
        if not steps:
            self._reach_end(sequence)

    def _reach_end(self, sequence: Sequence) -> None:
        run = self._stop_running(sequence)
        # A hold on the very last token shows SGLang's habit of letting an abort hide a stop.
        if len(sequence.ids) == sequence.hold_at:
            self.held.append(sequence)
            sequence.news.set()
        else:
            self._finish(sequence, run.plan.finish_reason)

    def _stop_running(self, sequence: Sequence, *, keep_output: bool = True) -> _Run:
        self.catch_up(sequence)
        run = self._running.pop(sequence)
        self._ends[run.last_step].remove(sequence)
        if not self._ends[run.last_step]:
            del self._ends[run.last_step]
        self._context_tokens -= sequence.length
        self._decoded_tokens -= run.given
        computed = run.plan.ids[: max(0, run.given - 1) if keep_output else 0]
        self._cache.unlock(self._cache.insert(run.cached, computed))
        self._short_of_memory = False
        return run

    def _finish(self, sequence: Sequence, reason: dict[str, Any]) -> None:
        sequence.finish_reason = reason
        sequence.finished.set()
        sequence.news.set()
        self.clock.set_busy(self.busy)

    def _evict(self) -> None:
        self._cache.shrink_to(self._settings.max_total_tokens - self._decoded_tokens)

    def _step_cost(self) -> float:
        settings = self._settings
        return self.slowdown * (
            settings.step_s
            + settings.step_s_per_request * len(self._running)
            + settings.step_s_per_context_token * self._context_tokens
        )

    def _spend(self, seconds: float) -> None:
        self._played += seconds
        self.busy_s += seconds
        self._sample(len(self._running))

    def _sample(self, running: int) -> None:
        if self._played - self._sampled_at >= _SAMPLE_EVERY_S:
            self._sampled_at = self._played
            self.samples.append((self._played, running))
