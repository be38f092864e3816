"""One simulated run: a trainer, the buffer's rules, and engines on paper."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from rolloutd.buffer.loop import dispatch
from rolloutd.buffer.loop.fleet import Fleet
from rolloutd.buffer.rules import admission, delivery, lifecycle, shards, steps
from rolloutd.buffer.rules.plan import plan_batch
from rolloutd.buffer.rules.stats import Stopwatch
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import BatchRecord, Cursor, Prompt, RunRecord, Weights
from rolloutd.buffer.state.status import Status
from rolloutd.config import Config
from rolloutd.planner.engines import Engines
from rolloutd.planner.lengths import Lengths
from rolloutd.planner.service import PaperService
from rolloutd.v1.buffer_pb2 import BatchStats


@dataclass(frozen=True)
class Figures:
    """Means over the steps after the warm-up.

    Attributes:
        trained: The share of the generated tokens that were neither discarded nor masked.
        response_tokens: The mean length of what was trained on.
    """

    step_s: float
    tokens_per_s: float
    trained: float
    staleness: float
    response_tokens: float


@dataclass(frozen=True)
class _Step:
    ended_at: float
    generated_tokens: int  # Since the run began.
    trained_tokens: int
    stats: BatchStats


class _EndlessPrompts:
    def __init__(self, group_size: int) -> None:
        self._prompt = Prompt(b"", list(range(group_size)), tokens=1)

    def take(self, ledger: Ledger, count: int) -> tuple[list[Prompt], Cursor]:
        return [self._prompt] * count, Cursor()


class Trial:
    """Its ticks apply the rules in the scheduler's order, and commit nothing."""

    def __init__(self, config: Config, engines: Engines, lengths: Mapping[str, Lengths]) -> None:
        self._now = 0.0
        self._ledger = Ledger(
            config.replaced(history=None), RunRecord(Weights.new(config.run, 0, ""))
        )
        self._fleet = Fleet(self._ledger, self._now)
        self._engines = engines
        self._service = PaperService(self._ledger, self._fleet, engines, lengths)
        self._prompts = {task.name: _EndlessPrompts(task.group_size) for task in config.tasks}

    def run(self, batch_size: int, train_s: float, *, warm_up: int, measured: int) -> Figures:
        done = [_Step(0, 0, 0, BatchStats())]
        for step in range(1, warm_up + measured + 1):
            batch = self._produce_batch(batch_size, step)
            groups = delivery.delivery_of(self._ledger, batch, replayed=False).groups
            self._train(train_s)
            if step % self._ledger.config.production.sync_weights_interval == 0:
                self._update_weights(step)
            counts = self._engines.generated_tokens, shards.trainable_tokens(batch, groups)
            done.append(_Step(self._now, *counts, BatchStats.FromString(batch.stats)))
        return _figures(done[warm_up], done[warm_up + 1 :])

    def _produce_batch(self, batch_size: int, step: int) -> BatchRecord:
        ledger, asked = self._ledger, delivery.BatchRequest(step, batch_size)
        delivery.request_batch(ledger, asked, self._now, self._fleet.void_lease, joins=False)
        while True:
            self._absorb()
            if plan := plan_batch(ledger):
                admission.update_modes(ledger, plan)
                if delivery.can_take(ledger, plan):
                    return delivery.take_batch(ledger, plan, Stopwatch(), self._now)
            if self._dispatch():
                if not len(self._engines.requests):
                    raise RuntimeError(f"nothing is being generated for batch {step}")
                self._now += self._engines.decode(math.inf)

    def _train(self, seconds: float) -> None:
        end = self._now + seconds
        while self._now < end:
            self._absorb()
            if self._dispatch():
                self._now += self._engines.decode(end - self._now)

    def _update_weights(self, step: int) -> None:
        """A recall stands for the abort of every request, whose cache the update empties."""
        while self._ledger.total(Status.RUNNING):
            self._dispatch(recalling=True)
            self._absorb()
        self._now += self._engines.settings.load_s
        steps.commit_weights(self._ledger, Weights.new(self._ledger.config.run, step, ""))

    def _absorb(self) -> None:
        self._service.report()
        self._fleet.absorb(self._fleet.listen(self._now)[0], self._now, {})
        lifecycle.expire(self._ledger)
        self._ledger.take_commit()

    def _dispatch(self, *, recalling: bool = False) -> bool:
        """Gives whether time may pass: it may not while a recall is unanswered."""
        has_more = True
        while has_more:
            leased, has_more = dispatch.produce(
                self._ledger, self._fleet, self._prompts, self._now, recalling=recalling
            )
            self._service.start([group for _, group in leased])
        return not self._fleet.is_recalling


def _figures(before: _Step, done: list[_Step]) -> Figures:
    seconds = done[-1].ended_at - before.ended_at
    trained = sum(step.trained_tokens for step in done)
    discarded = sum(step.stats.discarded_tokens + step.stats.masked_tokens for step in done)
    generated = done[-1].generated_tokens - before.generated_tokens
    return Figures(
        step_s=seconds / len(done),
        # The buffer may hold less at the end than at the start, which is no gain.
        tokens_per_s=min(trained, generated - discarded) / seconds,
        trained=1 - discarded / generated,
        staleness=fmean(step.stats.staleness_mean for step in done),
        response_tokens=fmean(step.stats.response_tokens_mean for step in done),
    )
