"""The real rules, under random lengths, timings, filters, failures, restarts and resumes.

A played fleet adds tokens to whichever rollouts it likes. Nothing here needs Redis.
"""

import copy
import random
from collections import Counter

import pytest

from rolloutd.buffer.loop import dispatch, waiting
from rolloutd.buffer.loop.nodes import lease_of
from rolloutd.buffer.rules import delivery, lifecycle, reports, steps
from rolloutd.buffer.rules.plan import plan_batch
from rolloutd.buffer.rules.stats import Stopwatch
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import Cursor, Prompt, RunRecord, Weights
from rolloutd.buffer.state.status import Status
from rolloutd.config import Config
from rolloutd.v1 import rollout_pb2, worker_pb2
from rolloutd.v1.buffer_pb2 import BatchStats

ROWS, GROUP_SIZE = 40, 2


class Rows:
    def __init__(self, name):
        self.name = name

    def take(self, ledger, count):
        cursor = ledger.task(self.name).cursor
        rows = range(cursor.position, min(ROWS, cursor.position + count))
        prompts = [Prompt(b"", list(range(GROUP_SIZE)), tokens=1, row=row) for row in rows]
        return prompts, Cursor(epoch=1) if rows.stop == ROWS else Cursor(position=rows.stop)


class World:
    """A run, with one played service. It stands in for the fleet too."""

    service_id = "played"
    deaths = 0.03

    def __init__(self, seed, production, weights, size, slots=8, rejected=0.0):
        self.random, self.size, self.slots = random.Random(seed), size, slots
        tasks = [
            {"name": name, "weight": weight, "dataset": {"path": "-", "epochs": 1}}
            | {"group_size": GROUP_SIZE}
            for name, weight in weights.items()
        ]
        self.config = Config(model="m", production=production, tasks=tasks)
        self.ledger = Ledger(self.config, RunRecord(Weights.new("run", 0, "")))
        prompts = [(name, row) for name in weights for row in range(ROWS)]
        self.lengths = {p: [self.draw_length() for _ in range(GROUP_SIZE)] for p in prompts}
        self.fates = {
            p: self.random.choice(["filter", "fail"]) if self.random.random() < rejected else "keep"
            for p in prompts
        }
        self.recalled, self.batches = set(), []
        self.sampled = Counter()  # Tokens, by prompt.

    def draw_length(self):
        return self.random.randint(1, 3) * (40 if self.random.random() < 0.05 else 1)

    def recall(self, group):
        self.recalled.add(group.group_id)

    def roomiest(self, task_name=""):
        return self if len(self.ledger.running()) < self.slots else None

    def service_for(self, group, roomiest):
        return roomiest

    def dispatch(self, loading=False):
        rows, has_more = {name: Rows(name) for name in self.config.task_by_name}, True
        while has_more:
            lifecycle.expire(self.ledger)
            _, has_more = dispatch.produce(self.ledger, self, rows, 0, loading=loading)
            while self.recalled:
                lifecycle.release(self.ledger, self.ledger.groups[self.recalled.pop()], 0)
                has_more = True

    def work(self):
        """Advances some of the running groups, each by some tokens."""
        running = self.ledger.running()
        for group in self.random.sample(running, min(len(running), self.random.randint(1, 4))):
            if self.random.random() < self.deaths:  # Its node dies.
                lifecycle.release(self.ledger, group, 0)
            else:
                self.advance(group, self.random.randint(1, 6))

    def advance(self, group, most):
        prompt, step = (group.task_name, group.row), self.ledger.run.weights.model_step
        report = worker_pb2.Report(lease=lease_of(group), number=group.lease.report + 1, final=True)
        for record, length in zip(group.rollouts, self.lengths[prompt], strict=True):
            if gained := min(most, length - record.tokens):
                self.sampled[prompt] += gained
                by_step = Counter(dict(record.trainable_by_step)) + Counter({step: gained})
                summary = worker_pb2.Summary(
                    tokens=record.tokens + gained,
                    oldest_step=min(by_step),
                    newest_step=step,
                    trainable=by_step,
                    finished=record.tokens + gained == length,
                )
                done = rollout_pb2.STATUS_COMPLETED if summary.finished else None
                own = report.rollouts.add(
                    rollout_id=record.rollout_id, status=done, summary=summary
                )
                own.stored.name = "piece"
                report.final &= summary.finished
        report.filtered = report.final and self.fates[prompt] == "filter"
        if report.final and self.fates[prompt] == "fail":
            report.rollouts[0].status, report.error = rollout_pb2.STATUS_FAILED, "played"
        reports.apply_report(self.ledger, report, 0)

    def ask(self):
        asked = delivery.BatchRequest(self.ledger.run.next_step, self.size)
        delivery.request_batch(self.ledger, asked, 0, lambda group: None, joins=False)

    def take_batch(self):
        """Gives False once the datasets have ended."""
        self.ask()
        for _ in range(10_000):
            self.dispatch()
            if not (plan := plan_batch(self.ledger)).needed:
                return False
            if delivery.can_take(self.ledger, plan):
                batch = delivery.take_batch(self.ledger, plan, Stopwatch(), 0)
                self.batches.append((batch, [self.ledger.groups[i] for i in batch.group_ids]))
                return True
            assert self.ledger.running(), "the batch lacks groups, and nothing runs"
            self.work()
        raise AssertionError("the batch never fills")

    def train(self):
        for _ in range(self.random.choice([0, 0, 3, 30])):
            self.dispatch()
            self.work()
        if (step := self.ledger.run.train_step) % self.config.production.sync_weights_interval == 0:
            self.dispatch(loading=True)
            steps.commit_weights(self.ledger, Weights.new("run", step, ""))

    def snapshot(self):
        ledger = self.ledger
        stored = copy.deepcopy(ledger.run), [*ledger.groups.values()], [*ledger.batches.values()]
        return stored, self.sampled.copy(), self.batches.copy()

    def restore(self, snapshot):
        (run, *records), sampled, batches = snapshot
        self.ledger = Ledger(self.config, copy.deepcopy(run), *records)
        self.sampled, self.batches = sampled.copy(), batches.copy()

    def play(self):
        saved = self.snapshot()
        while self.take_batch():
            self.train()
            if (event := self.random.random()) < 0.1:
                saved = self.snapshot()
            elif event < 0.2:
                self.restore(self.snapshot())  # The buffer restarts.
            elif event < 0.23:
                self.restore(saved)  # The trainer resumes a checkpoint.
                saved = self.snapshot()
        return self

    @property
    def delivered(self):
        return [(g.task_name, g.row) for _, groups in self.batches for g in groups]

    @property
    def kept(self):
        return [prompt for prompt, fate in self.fates.items() if fate == "keep"]

    @property
    def resampled(self):
        return [p for p in self.kept if self.sampled[p] != sum(self.lengths[p])]


def any_world(seed, **production):
    choose = random.Random(f"settings {seed}").choice
    production = {
        "strategy": choose(["sync", "async", "async", "continuous", "continuous"]),
        "over_sample_threshold": choose([0.2, 3, "auto"]),
        "max_staleness": choose([1, 1, 2, 4]),
        "max_token_staleness": choose([None, None, None, 1]),
        "sync_weights_interval": choose([1, 1, 2, 3]),
        "max_buffered_batches": choose([2, 4, 9]),
        "enable_partial_rollout": True,
        "replay_policy": choose(["fifo", "staleness"]),
    } | production
    weights = choose([{"a": 1}, {"a": 1, "b": 1}, {"a": 5, "b": 0.7, "c": 2}])
    return World(
        seed, production, weights, choose([1, 3, 4, 8]), choose([2, 8, 100]), choose([0, 0.5])
    )


@pytest.mark.sweep
@pytest.mark.parametrize("seeds", [range(n, n + 15) for n in range(0, 60, 15)], ids=str)
def test_under_wait_the_rollouts_delivered_are_those_first_sampled(seeds):
    stalest = Counter()
    for seed in seeds:
        world = any_world(seed).play()

        assert sorted(world.delivered) == world.kept, seed
        assert world.resampled == [], seed
        own = world.config.production
        lifetime = (own.max_staleness + 1) * own.sync_weights_interval
        for batch, groups in world.batches:
            for group in groups:
                assert [r.tokens for r in group.rollouts] == world.lengths[
                    group.task_name, group.row
                ]
                assert batch.train_step - group.oldest_step <= lifetime, seed
                stalest[batch.train_step - group.oldest_step == lifetime] += 1
    assert min(stalest[True], stalest[False]) > 50, "groups came both early and at their deadline"


@pytest.mark.slow
def test_under_expire_the_same_runs_sample_again_what_was_long():
    worlds = [any_world(seed, on_stale="expire", strategy="async").play() for seed in range(10)]

    assert all(sorted(world.delivered) == world.kept for world in worlds)
    assert sum(len(world.resampled) for world in worlds) > 10


@pytest.mark.slow
def test_under_mask_every_group_is_delivered_once_and_its_stale_tokens_are_masked():
    masked = 0
    for seed in range(20):
        world = any_world(seed, on_stale="mask", max_token_staleness=None).play()

        assert (sorted(world.delivered), world.resampled) == (world.kept, []), seed
        own = world.config.production
        for batch, groups in world.batches:
            first = max(0, batch.train_step - (own.max_staleness + 1) * own.sync_weights_interval)
            by_step = [one for g in groups for r in g.rollouts for one in r.trainable_by_step]
            stale = sum(tokens for step, tokens in by_step if step < first)
            assert set(batch.trainable_from.values()) == {first}
            assert BatchStats.FromString(batch.stats).masked_tokens == stale
            masked += stale
    assert masked > 100


@pytest.mark.parametrize("seed", range(5))
def test_among_more_due_groups_than_places_draw_order_decides(seed):
    on_policy = {"strategy": "async", "over_sample_threshold": 0, "max_staleness": 0}
    world = World(seed, on_policy, {"a": 1}, size=4, slots=100, rejected=0.6)
    world.deaths = 0  # A group that has lost its node before any token is not in the line.
    world.ledger.task("a").filter_kept = 1.0  # It expects to keep a quarter.

    world.play()

    assert world.delivered == world.kept
    assert world.resampled, "more groups were started than had places"


def due_world():
    """Batch 2 holds all that it needs, and group 1 from the first step is still running."""
    world = World(0, {"strategy": "async", "over_sample_threshold": 1}, {"a": 1}, size=2)
    world.lengths = dict.fromkeys(world.lengths, (1, 1)) | {("a", 0): (2_000, 1)}
    for _ in range(2):
        world.ask()
        world.dispatch()
        for group in world.ledger.running():
            world.advance(group, 600)
        world.dispatch()
        if delivery.can_take(world.ledger, plan := plan_batch(world.ledger)):
            delivery.take_batch(world.ledger, plan, Stopwatch(), 0)
            steps.commit_weights(world.ledger, Weights.new("run", 1, ""))
    return world


def test_a_batch_names_the_due_groups_that_it_waits_for():
    world = due_world()

    assert world.ledger.total(Status.COMPLETED) == 3
    assert waiting.due_groups(plan_batch(world.ledger)) == "group 1 (1,201 tokens so far)"


def test_a_due_group_gets_the_first_free_slot():
    world = due_world()
    lifecycle.release(world.ledger, *world.ledger.running(), 0)
    world.size, world.slots = 4, 1

    world.ask()
    world.dispatch()

    assert [group.group_id for group in world.ledger.running()] == [1]


@pytest.mark.parametrize(
    ("run", "task", "chosen"),
    [
        ({}, {}, "wait"),
        ({"strategy": "async"}, {}, "wait"),
        ({"strategy": "async"}, {"on_stale": "mask"}, "mask"),
        ({"strategy": "async", "max_attempts": 3}, {}, "expire"),
        ({"strategy": "async", "max_attempts": 3}, {"on_stale": "wait"}, "wait"),
        ({"strategy": "async"}, {"tail_batch_trigger_size": 4}, "expire"),
        ({"strategy": "continuous", "enable_partial_rollout": "false"}, {}, "expire"),
        ({"strategy": "async"}, {"enable_partial_rollout": False}, "expire"),
        ({"enable_partial_rollout": False}, {}, "wait"),
    ],
)
def test_the_settings_of_expiry_select_it(run, task, chosen):
    config = Config(model="m", production=run, tasks=[{"production": task}])

    assert config.production_of("default").on_stale == chosen


def test_waiting_needs_partial_rollouts():
    production = {"strategy": "async", "on_stale": "wait", "enable_partial_rollout": False}

    with pytest.raises(ValueError, match="on_stale: wait needs enable_partial_rollout"):
        Config(model="m", production=production, tasks=[{}])
