"""Drives the real scheduler and the real store through random histories.

The inference services are played here, at the level of the worker protocol, and so is the clock.
"""

import asyncio
import secrets
from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from redis.asyncio import Redis

import rolloutd
from rolloutd import packing
from rolloutd.buffer.api.batch_stream import delivery_messages
from rolloutd.buffer.fleet import Outbox
from rolloutd.buffer.prompts.source import PromptSource
from rolloutd.buffer.rules.delivery import Request
from rolloutd.buffer.rules.records import Weights
from rolloutd.buffer.rules.status import UNDELIVERED, Status
from rolloutd.buffer.scheduler import Scheduler
from rolloutd.buffer.store.store import Store
from rolloutd.client import streams
from rolloutd.config import Config
from rolloutd.v1 import buffer_pb2, rollout_pb2, worker_pb2
from tests.support.audit import audit
from tests.support.cluster import questions, write_rows

PRODUCTION = st.fixed_dictionaries(
    {
        "strategy": st.sampled_from(["async", "continuous", "sync"]),
        "over_sample_threshold": st.sampled_from([1, 0.4, 0]),
        "enable_partial_rollout": st.sampled_from([True, False]),
        "max_staleness": st.sampled_from([1, 0, 2, None]),
        "max_token_staleness": st.sampled_from([0, None, 1]),
        "sync_weights_interval": st.sampled_from([1, 1, 2]),
        "tail_batch_trigger_size": st.sampled_from([0, -1, 2]),
        "max_attempts": st.integers(1, 3),
        "replay_policy": st.sampled_from(["fifo", "staleness"]),
        "retain_batches": st.integers(1, 2),
    }
)
OUTCOMES = st.sampled_from(["partly", "complete", "filter", "fail"])


class Run(RuleBasedStateMachine):
    def __init__(self, runner, redis_url, dataset, model, seen):
        super().__init__()
        self.wait, self.redis_url, self.dataset, self.model = runner.run, redis_url, dataset, model
        self.seen = seen  # What the whole search has reached.
        self.redis = Redis.from_url(redis_url)
        self.now = 0.0
        self.jobs = {}  # Lease token -> assignment, as the played service has advanced it.
        self.returned = []  # Final reports, to send again later.
        self.call = None
        self.delivered = set()
        self.sent = Counter()  # What the played service produced under valid leases.
        self.counted = Counter()  # What batches reported or held.

    @initialize(
        production=PRODUCTION,
        size=st.integers(1, 4),
        epochs=st.sampled_from([None, 1]),
        steps_behind=st.sampled_from([3, 0, 1]),
    )
    def begin(self, production, size, epochs, steps_behind):
        self.size, self.production = size, production
        tasks = [
            {"name": "a", "dataset": {"path": self.dataset, "epochs": epochs}, "group_size": 2},
            {"name": "b", "dataset": {"path": self.dataset}, "group_size": 1, "weight": 0.4},
        ]
        patient = {"weights_wait_s": 1e9, "stall_timeout_s": 1e9, "lease_s": 1000}
        self.config = Config(
            run=secrets.token_hex(6), model="m", tasks=tasks, production=production | patient
        )
        self.sources = {
            task.name: PromptSource(task, self.model, self.config) for task in self.config.tasks
        }
        self.store = Store(self.redis, self.config)
        self.restart_buffer()
        for _ in range(steps_behind):
            self.train_a_step()
        self.ask()

    def teardown(self):
        self.wait(self.redis.aclose())

    @property
    def ledger(self):
        return self.scheduler.ledger

    @rule()
    def restart_buffer(self):
        assert self.wait(self.store.lease.acquire())
        ledger = self.wait(self.store.load())
        if hasattr(self, "scheduler"):
            assert (ledger.run, ledger.groups) == (self.ledger.run, self.ledger.groups)
            assert ledger.batches == self.ledger.batches
        self.scheduler, self.call = (
            Scheduler(self.store, ledger, self.sources, lambda: self.now),
            None,
        )
        self.reconnect()

    @rule()
    def reconnect(self):
        self.outbox = Outbox()
        leases = [job.lease for job in self.jobs.values()]
        self.send(hello=worker_pb2.Hello(service_id="played", leases=leases))

    @rule()
    def lose_leases(self):
        """The service is silent for too long, and then reports the work that it went on with."""
        late = [self.advance(token, "complete", valid=False) for token in list(self.jobs)]
        self.now += 2000
        self.tick()
        self.reconnect()
        self.send(reports=late)

    @precondition(lambda self: self.call is None)
    @rule()
    def ask(self):
        async def ask():
            return self.scheduler.ask(Request(self.ledger.run.next_step, self.size))

        self.call = self.wait(ask())
        self.tick()

    @precondition(lambda self: self.call is not None)
    @rule()
    def cancel(self):
        self.call.cancel()
        self.call = None

    @precondition(lambda self: self.jobs)
    @rule(data=st.data())
    def work(self, data):
        tokens = data.draw(st.permutations(range(len(self.jobs))))[: data.draw(st.integers(1, 6))]
        chosen = [list(self.jobs)[index] for index in tokens]
        self.send(reports=[self.advance(token, data.draw(OUTCOMES)) for token in chosen])

    @precondition(lambda self: self.returned)
    @rule()
    def repeat_old_reports(self):
        self.send(reports=self.returned[-5:])

    @precondition(lambda self: self.ledger.run.weights.model_step < self.ledger.run.train_step)
    @rule()
    def update_weights(self):
        weights = Weights.new("run", self.ledger.run.train_step, "path")
        self.scheduler.loading = weights
        self.tick()
        assert not self.jobs, "an update recalls everything"
        self.ledger.run.weights, self.scheduler.loading = weights, None
        self.send()

    @rule()
    def pause_and_continue(self):
        self.ledger.run.paused = True
        self.tick()
        assert not self.jobs, "a pause recalls everything"
        self.ledger.run.paused = False
        self.tick()

    @rule()
    def train_a_step(self):
        """Whatever has happened so far, a healthy fleet fills the next batch."""
        if self.ledger.run.weights.model_step < self.ledger.run.train_step:
            self.update_weights()
        step = self.ledger.run.next_step
        if self.call is None:
            self.ask()
        while self.ledger.run.train_step < step:
            assert self.jobs, self.scheduler.progress.waiting_for
            self.send(reports=[self.advance(list(self.jobs)[-1], "complete")])

    def advance(self, token, outcome, *, final=False, valid=True):
        job = self.jobs[token]
        step = int(job.weights_version.partition(".")[0])
        rollouts = [r for r in job.group.rollouts if r.status != rollout_pb2.STATUS_COMPLETED]
        for rollout in rollouts:
            steps = [*packing.unpack_runs(rollout.response_model_steps), step]
            rollout.response_ids = packing.pack_ids([rollout.rollout_id] * len(steps))
            rollout.logprobs = packing.pack_logprobs(steps)
            rollout.response_model_steps.CopyFrom(packing.pack_runs(steps))
            rollout.response_mask.CopyFrom(packing.pack_runs([1] * len(steps)))
            self.sent["produced_tokens"] += valid
            if outcome == "fail":
                rollout.status, rollout.error = rollout_pb2.STATUS_FAILED, "played"
            elif outcome != "partly" or rollout is not rollouts[-1]:
                rollout.status = rollout_pb2.STATUS_COMPLETED
                rollout.finish_reason, rollout.reward = rollout_pb2.FINISH_REASON_STOP, 1
                self.sent["produced_samples"] += valid
        rejected = {"fail": "failed_samples", "filter": "filtered_samples"}.get(outcome)
        if rejected:
            self.sent[rejected] += len(job.group.rollouts)
        final = final or outcome != "partly"
        report = worker_pb2.Report(
            lease=job.lease, rollouts=rollouts, final=final, filtered=outcome == "filter"
        )
        if final:
            del self.jobs[token]
            self.returned.append(report)
        return report

    def send(self, **message):
        status = buffer_pb2.WorkerStatus(
            state="ready", weights_version=self.ledger.run.weights.version
        )
        workers = [worker_pb2.WorkerClaim(status=status, capacity=12)]
        request = worker_pb2.WorkRequest(workers=workers, **message)
        self.scheduler.fleet.receive("played", self.outbox, request)
        self.tick()

    def tick(self):
        self.now += 1
        for _ in range(3):  # The real loop wakes itself for another round.
            self.wait(self.scheduler.tick())
        if self.call is not None and self.call.done():
            delivery, self.call = self.call.result(), None
            self.check_batch(self.wait(self.receive(delivery)))
        recalled = []
        while not self.outbox.empty() and (message := self.outbox.get_nowait()):
            recalled += [lease.token for lease in message.recalled]
            for assignment in message.assignments:
                self.jobs[assignment.lease.token] = assignment
        if recalled := [token for token in recalled if token in self.jobs]:
            self.seen["recalls"] += 1
            self.send(reports=[self.advance(token, "partly", final=True) for token in recalled])

    async def receive(self, delivery):
        read = buffer_pb2.ProduceBatchResponse.FromString
        messages = [read(message) async for message in delivery_messages(self.store, delivery)]
        return streams.as_batch(streams.receive(messages))

    def check_batch(self, batch: rolloutd.Batch):
        def too_stale(steps, bound):
            limit = (
                np.inf if bound is None else (bound + 1) * self.production["sync_weights_interval"]
            )
            return batch.train_step - steps - 1 >= limit

        assert len(batch.groups) == self.size
        for group in batch.groups:
            prompt = (group.task_name, group.epoch, group.row)
            assert prompt not in self.delivered, "no prompt is delivered twice in an epoch"
            self.delivered.add(prompt)
            self.seen["delivered after expiry or restart"] += group.attempts > 0
            for rollout in group.rollouts:
                steps = rollout.response_model_steps
                assert not too_stale(steps, self.production["max_staleness"]).any()
                masked = too_stale(steps, self.production["max_token_staleness"])
                assert (rollout.response_mask == ~masked).all()
                assert rollout.response_mask.any()
                assert (rollout.response_ids == rollout.rollout_id).all()
                assert (rollout.logprobs == steps).all()
                assert self.production["enable_partial_rollout"] or len(set(steps)) == 1
                self.counted["delivered_tokens"] += len(steps)
                self.seen["mixed steps"] += len(set(steps)) > 1
                self.seen["masked tokens"] += masked.any()
        for name in (*self.sent_names, "discarded_tokens"):
            self.counted[name] += getattr(batch.stats, name)
        assert self.production["strategy"] == "continuous" or batch.stats.leftover_running == 0

    sent_names = ("produced_tokens", "produced_samples", "failed_samples", "filtered_samples")

    @invariant()
    def redis_agrees_with_itself_and_with_the_ledger(self):
        stored = audit(self.redis_url, self.config.run)
        assert {i: g["status"] for i, g in stored.items()} == {
            i: g.status for i, g in self.ledger.groups.items()
        }
        self.seen.update({group["status"] for group in stored.values()})

    @invariant()
    def the_counters_add_up(self):
        def total(name):
            tasks = self.ledger.run.tasks.values()
            return self.counted[name] + sum(getattr(task.tally, name) for task in tasks)

        assert {name: total(name) for name in self.sent_names} == {
            n: self.sent[n] for n in self.sent_names
        }
        groups = self.ledger.groups.values()
        held = sum(group.tokens for group in groups if group.status in UNDELIVERED)
        assert (
            total("produced_tokens")
            == self.counted["delivered_tokens"] + total("discarded_tokens") + held
        )

    @invariant()
    def no_prompt_is_lost(self):
        cursors = [task.cursor for task in self.ledger.run.tasks.values()]
        drawn = sum(cursor.epoch * 6 + cursor.position for cursor in cursors)
        assert drawn == len(self.delivered) + len(self.ledger.groups) - self.ledger.total(
            Status.ARCHIVED
        )


@pytest.mark.timeout(600)
def test_random_histories_keep_every_promise(start_redis, tmp_path, model):
    redis_url, dataset, seen = (
        start_redis(),
        write_rows(tmp_path / "d.jsonl", questions(6)),
        Counter(),
    )
    search = settings(
        max_examples=60,
        stateful_step_count=40,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )

    with asyncio.Runner() as runner:
        run_state_machine_as_test(
            lambda: Run(runner, redis_url, dataset, model, seen), settings=search
        )

    reached = {
        "recalls",
        "mixed steps",
        "masked tokens",
        "delivered after expiry or restart",
        *Status,
    }
    assert reached <= set(+seen), "the search must reach every corner that it is meant to check"
