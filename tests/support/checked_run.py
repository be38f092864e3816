"""The state of the state machine, and what must hold after each of its rules."""

import itertools
from collections import Counter

from hypothesis.stateful import RuleBasedStateMachine, invariant

import rolloutd
from rolloutd.buffer.api.grpc.batch_stream import delivery_messages
from rolloutd.buffer.api.grpc.group_stream import on_the_wire
from rolloutd.buffer.rules import undelivered
from rolloutd.buffer.rules.delivery import BatchRequest
from rolloutd.buffer.state.backlog import end_of
from rolloutd.buffer.state.lanes import Origin
from rolloutd.buffer.state.status import UNDELIVERED
from rolloutd.client import streams
from rolloutd.v1 import buffer_pb2 as pb
from tests.support.audit import audit, unnamed

ROWS = 6
TALLIES = ("produced_tokens", "produced_samples", "failed_samples", "filtered_samples")


async def read(items, response):
    sent = [message async for item in items for message in on_the_wire(item)]
    return streams.receive(map(response.FromString, sent))


class CheckedRun(RuleBasedStateMachine):
    """The tasks are "a" and "b". A subclass sets `config`, `size`, `view` and `buffer`."""

    def __init__(self, runner, redis_url, folder, model, seen):
        super().__init__()
        self.runner, self.redis_url, self.folder, self.model = runner, redis_url, folder, model
        self.seen = seen  # What the whole search has reached.
        self.numbers = itertools.count(1)
        self.buffer = self.call = self.saved = None
        self.earlier_terms = Counter()  # What the counters of the metrics came to.
        self.reported = Counter()  # What the statistics of batches have told.
        self.written, self.held_before = {}, set()  # Rollouts, by their key and payload.

    def teardown(self):
        if self.buffer:
            self.buffer.close()

    @property
    def ledger(self):
        return self.buffer.ledger

    @property
    def run(self):
        return self.buffer.run

    def new_path(self):
        return f"weights-{next(self.numbers)}"

    def request(self, step):
        async def ask():
            return self.run.ask(BatchRequest(step, self.size))

        call = self.buffer.wait(ask())
        self.buffer.settle()
        return call

    def ask(self):
        self.call = self.request(self.view.train_step + 1)
        self.settle()

    def receive(self, delivery):
        messages = delivery_messages(self.run, delivery)
        return streams.as_batch(self.buffer.wait(read(messages, pb.ProduceBatchResponse)))

    def settle(self):
        self.buffer.now += 1
        self.buffer.settle()
        if not (self.call and self.call.done()):
            return
        call, self.call = self.call, None
        if isinstance(ended := call.exception(), rolloutd.DatasetExhausted):
            assert ended.undelivered_prompts == sum(ROWS - self.view.delivered(n) for n in "ab")
            self.seen["exhausted with prompts undelivered"] += ended.undelivered_prompts > 0
            return
        batch = self.receive(call.result())
        self.view.take(batch, self.seen)
        ended = all(task.cursor.epoch for task in self.ledger.run.tasks.values())
        assert len(batch.groups) == self.size or (batch.short and ended)
        assert self.view.in_file["strategy"] == "continuous" or not batch.stats.leftover_running
        self.reported.update({n: getattr(batch.stats, n) for n in (*TALLIES, "discarded_tokens")})
        lengths = [len(r.response_ids) for group in batch.groups for r in group.rollouts]
        self.reported["delivered_tokens"] += sum(lengths)

    def trained(self):
        return [group for group in self.ledger.groups.values() if group.origin is not Origin.EVAL]

    def held_tokens(self):
        return sum(group.tokens for group in self.trained() if group.status in UNDELIVERED)

    def made(self):
        return {key: sum(self.buffer.made[name][key] for name in "ab") for key in TALLIES}

    def counters(self):
        return {key: sum(self.ledger.lifetime_tally(name, key) for name in "ab") for key in TALLIES}

    def tally(self, key):
        return self.reported[key] + sum(getattr(self.ledger.task(n).tally, key) for n in "ab")

    def unaccounted_tokens(self):
        spent = self.reported["delivered_tokens"] + self.tally("discarded_tokens")
        return self.tally("produced_tokens") - spent - self.held_tokens()

    def follow_rewind(self):
        """It ends the call. It drops the tallies, or brings back those of a checkpoint."""
        call, self.call = self.call, None
        assert call is None or isinstance(call.exception(), rolloutd.Conflict)
        self.reported.update({key: made - self.tally(key) for key, made in self.made().items()})
        self.reported["delivered_tokens"] += self.unaccounted_tokens()

    @invariant()
    def redis_agrees_with_itself_and_with_the_ledger(self):
        stored = audit(self.redis_url, self.config.run)
        assert {i: g["status"] for i, g in stored.items()} == {
            i: g.status for i, g in self.ledger.groups.items()
        }
        self.seen.update({group["status"] for group in stored.values()})
        if unnamed(self.redis_url, self.config.run):  # A void lease has left them.
            self.buffer.collect()
        assert not unnamed(self.redis_url, self.config.run)

    @invariant()
    def each_judged_rollout_is_held_or_enters_the_history_once(self):
        def judged(groups):
            return {(g.key, r.payload) for g in groups for r in g.rollouts if r.reward is not None}

        audit(self.redis_url, self.config.run)  # The backlog's pieces are there.
        for ended in filter(None, (one.ended for one in self.ledger.backlog.entries.values())):
            self.seen[f"history of {ended.outcome} rollouts"] += 1
            for rollout in judged([ended.group]):
                assert ended.branch not in self.written.setdefault(rollout, set())
                self.written[rollout].add(ended.branch)
        held = judged(group for group in self.ledger.groups.values() if not end_of(group))
        assert self.held_before - held <= self.written.keys()
        self.held_before = held
        if self.ledger.backlog.entries:
            self.ledger.backlog.remove(list(self.ledger.backlog.entries))
            self.buffer.settle()

    @invariant()
    def each_lease_is_held_by_its_service_alone(self):
        leases = [(group.lease.service_id, group.lease.token) for group in self.ledger.running()]
        assert sorted(leases) == sorted(
            (service.name, token) for service, token in self.buffer.jobs
        )
        self.seen["two busy services"] += len(dict(leases)) == 2

    @invariant()
    def the_counters_add_up(self):
        assert {key: self.tally(key) for key in TALLIES} == self.made()
        assert {
            key: n + self.earlier_terms[key] for key, n in self.counters().items()
        } == self.made()
        assert self.unaccounted_tokens() == 0

    @invariant()
    def each_prompt_is_delivered_or_held_or_counted(self):
        for name in "ab":
            cursor, counts = self.ledger.task(name).cursor, undelivered.by_cause(self.ledger, name)
            own = [g for g in self.trained() if (g.task_name, g.origin) == (name, Origin.DATASET)]
            held = sum(group.status in UNDELIVERED for group in own)
            drawn = cursor.epoch * ROWS + cursor.position
            assert drawn == self.view.delivered(name) + held + sum(counts.values())
            assert counts["rewound"] == 0
