"""Drives the real scheduler, controls and store through random histories.

The inference services are played, at the level of the worker protocol, and so is the clock.
"""

import asyncio
import copy
import itertools
import secrets
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import rolloutd
from rolloutd.buffer.query import syntax
from rolloutd.buffer.state.status import UNDELIVERED, Status
from rolloutd.client import streams
from rolloutd.config import Config
from rolloutd.config.steering import ConfigPatch
from rolloutd.core.group import write_group
from rolloutd.v1 import buffer_pb2 as pb
from tests.support.checked_run import ROWS, TALLIES, CheckedRun, read
from tests.support.cluster import questions, write_rows
from tests.support.played import Buffer, Service, logprob_of
from tests.support.trainer_view import PUT, TrainerView, content

GROUP_SIZES = {"a": 2, "b": 1}
STEERABLE = {
    "over_sample_threshold": st.sampled_from([1, 0.4, 0]),
    "max_staleness": st.sampled_from([1, 0, 2, None]),
    "max_token_staleness": st.sampled_from([0, None, 1]),
    "max_buffered_batches": st.sampled_from([4, 1, 2]),
}
PRODUCTION = st.fixed_dictionaries(
    {
        "strategy": st.sampled_from(["async", "continuous", "sync"]),
        "on_stale": st.sampled_from(["expire", "wait", "mask"]),
        "enable_partial_rollout": st.sampled_from([True, False]),
        "sync_weights_interval": st.sampled_from([1, 1, 2]),
        "tail_batch_trigger_size": st.sampled_from([0, -1, 2]),
        "max_attempts": st.integers(1, 3),
        "replay_policy": st.sampled_from(["fifo", "staleness"]),
        "retain_batches": st.integers(1, 2),
    }
    | STEERABLE
)
# Few of those settings let a rollout span several weights, so half of the runs get these on top.
CARRYING_OVER = {
    "enable_partial_rollout": True,
    "over_sample_threshold": 1,
    "max_buffered_batches": 4,
    "max_staleness": 2,
    "max_token_staleness": 0,
}
OUTCOMES = st.sampled_from(["partly", "complete", "filter", "fail"])
PICK = st.integers(0, 11)  # An index, modulo the length of what it picks from.


def pick(index, choices):
    return list(choices)[index % len(choices)]


class Run(CheckedRun):
    @initialize(
        production=PRODUCTION | PRODUCTION.map(lambda own: own | CARRYING_OVER),
        size=st.integers(1, 4),
        epochs=st.sampled_from([(None, None), (1, 1), (1, None), (1, 1)]),
        steps_behind=st.sampled_from([3, 0, 1]),
        services=st.sampled_from([2, 1]),
        first=OUTCOMES,
    )
    def begin(self, production, size, epochs, steps_behind, services, first):
        if production["on_stale"] != "expire":
            production = production | {"enable_partial_rollout": True}
        path = self.folder / "rows.jsonl"
        tasks = [
            {"name": name, "dataset": {"path": path, "epochs": own}, "group_size": group_size}
            for (name, group_size), own in zip(GROUP_SIZES.items(), epochs, strict=True)
        ]
        patient = {"weights_wait_s": 1e9, "stall_timeout_s": 1e9, "lease_s": 1000}
        self.config = Config(
            run=secrets.token_hex(6),
            model="weights-0",
            state_dir=self.folder,
            tasks=[tasks[0], tasks[1] | {"weight": 0.4}],
            eval_tasks=[{"name": name, "dataset": str(path), "group_size": 2} for name in "ef"],
            production=production | patient,
        )
        self.size, self.view = size, TrainerView(production)
        self.buffer = Buffer(self.runner, self.redis_url, self.config, self.model, self.seen)
        if services == 2:
            self.buffer.services.append(Service("second", self.buffer))
        self.buffer.lead(self.buffer.load())
        self.train(steps_behind, first)
        self.ask()

    # The services

    @precondition(lambda self: self.buffer.jobs)
    @rule(turns=st.lists(st.tuples(PICK, OUTCOMES), min_size=1, max_size=6))
    def work(self, turns):
        for index, outcome in turns:
            if self.buffer.jobs:
                service, token = pick(index, self.buffer.jobs)
                service.work(token, outcome)
        self.settle()

    @rule(which=PICK, event=st.sampled_from(["joins", "reconnects", "restarts", "repeats"]))
    def a_service(self, which, event):
        services = self.buffer.services
        if event == "joins" and len(services) == 1:
            services.append(Service("second", self.buffer))
            which = 1
        service = pick(which, services)
        if event == "restarts":
            service.jobs.clear()
        if event == "repeats":
            service.send_reports([report for other in services for report in other.void[-5:]])
        else:
            service.connect()
        self.settle()

    @rule(which=PICK)
    def lose_leases(self, which):
        """A service is silent for too long, and then reports the work that it went on with."""
        services = self.buffer.services
        silent = services.pop(which % len(services))
        self.buffer.now += 2000
        for service in services:
            service.send()
        self.buffer.settle()
        services.append(silent)
        silent.connect()
        self.buffer.settle()
        silent.send_reports(silent.void[-6:])
        self.settle()

    @rule()
    def restart_buffer(self):
        ledger, before = self.buffer.load(), self.ledger
        assert (ledger.run, ledger.groups) == (before.run, before.groups)
        assert (ledger.batches, ledger.receipts) == (before.batches, before.receipts)
        assert ledger.config == before.config
        self.earlier_terms.update(self.counters())
        self.call = None
        self.buffer.lead(ledger)

    # The trainer

    @rule()
    def ask_or_cancel(self):
        if self.call:
            self.call.cancel()
            self.call = None
        else:
            self.ask()

    @precondition(lambda self: self.view.kept)
    @rule(index=PICK)
    def ask_again(self, index):
        step = pick(index, self.view.kept)
        call = self.request(step)
        assert content(self.receive(call.result())) == self.view.kept[step]

    @precondition(lambda self: self.view.model_step < self.view.train_step)
    @rule()
    def update_weights(self):
        step, path = self.view.train_step, self.new_path()
        self.buffer.call(self.run.control.update_weights(step, path))
        self.view.paths[step] = path
        self.settle()

    @rule()
    def pause_and_continue(self):
        self.buffer.call(self.run.control.pause())
        assert not self.buffer.jobs, "a pause recalls everything"
        self.settle()
        self.buffer.call(self.run.control.continue_(None))
        self.settle()

    @rule(steps=st.integers(1, 3), first=OUTCOMES)
    def train(self, steps, first):
        for _ in range(steps):
            self.train_a_step(itertools.chain([first], itertools.repeat("complete")))

    def train_a_step(self, outcomes):
        """Whatever has happened so far, a healthy fleet fills the next batch."""
        if self.view.model_step < self.view.train_step:
            self.update_weights()
        if self.call is None:
            self.ask()
        while self.call:
            assert self.buffer.jobs, self.buffer.scheduler.progress.waiting_for
            service, token = self.buffer.jobs[-1]
            service.work(token, next(outcomes))
            self.settle()

    @precondition(lambda self: len(self.view.paths) > 1)
    @rule(index=PICK)
    def go_back(self, index):
        self.start(index % (len(self.view.paths) - 1), "back")

    @rule(index=PICK, way=st.sampled_from(["other weights", "back", "ahead", "fresh"]))
    def start(self, index, way):
        view = self.view
        step, path = pick(index, view.paths.items())
        if way in ("other weights", "ahead"):
            step = view.model_step if way == "other weights" else view.train_step + 1 + index % 2
            path = self.new_path()

        with self.buffer.one_service_away():
            started = self.buffer.call(self.run.control.start(step, path, way == "fresh"))

        first_lost = step if way == "other weights" else step + 1
        held = [r for g in self.trained() if g.status in UNDELIVERED for r in g.rollouts]
        assert all(r.newest_step is None or r.newest_step < first_lost for r in held)
        if way == "fresh":
            self.view = TrainerView(view.in_file, paths={step: path}, train_step=step)
        else:
            gone = view.prompts.keys() - view.kept.keys()
            self.seen["prompts drawn again by start"] += any(own > step for own in gone)
            view.start(step, path)
            assert not started.warning or "history lacks" in started.warning
        self.follow_rewind()

    @rule(behind=st.booleans())
    def save(self, behind):
        view = self.view
        step = view.train_step - (behind and view.model_step < view.train_step in view.kept)
        self.buffer.call(self.run.checkpoints.save("saved", step))
        saved = copy.deepcopy(view)
        saved.kept = {later: own for later, own in saved.kept.items() if later > step}
        self.saved = saved, self.held_tokens()

    @precondition(lambda self: self.saved)
    @rule()
    def resume(self):
        checkpoints, (view, tokens) = self.run.checkpoints, self.saved
        with self.buffer.one_service_away():
            self.buffer.call(
                checkpoints.resume("saved", replace=True, weights_path="", request_id="")
            )
        self.view = copy.deepcopy(view)
        assert self.held_tokens() <= tokens
        self.seen["resumes"] += 1
        self.follow_rewind()

    @rule(name=st.sampled_from("ef"), outcomes=st.lists(OUTCOMES, max_size=3), stay=st.booleans())
    def evaluate(self, name, outcomes, stay):
        """After `outcomes`, the rest completes, or else the caller leaves."""
        script = itertools.chain(outcomes, itertools.repeat("complete") if stay else ())

        def work():
            if outcome := next(script, None):
                own = [(s, t) for s, t in self.buffer.jobs if s.jobs[t].group.task_name == name]
                service, token = (own or self.buffer.jobs)[0]
                service.work(token, outcome if own else "complete")
            return outcome

        messages = self.run.evaluator.evaluate(name, None)
        try:
            result = streams.as_evaluation(
                self.buffer.call(read(messages, pb.EvaluateResponse), work)
            )
        except TimeoutError:
            assert not stay
            return
        finally:
            self.settle()
        assert [(g.task_name, g.row) for g in result.groups] == [(name, n) for n in range(ROWS)]
        assert result.metrics.failed_groups <= outcomes.count("fail"), (
            "earlier failures are retried"
        )
        for rollout in (rollout for group in result.groups for rollout in group.rollouts):
            assert set(rollout.response_model_steps) <= {self.view.model_step}
            self.view.check_weights(rollout)
        self.seen["evaluations"] += 1

    # Producers and operators

    @rule(name=st.sampled_from("ab"), index=PICK, repeat=st.booleans())
    def put(self, name, index, repeat):
        view, row = self.view, next(self.numbers)
        step, path = pick(index, sorted(view.paths.items())[-2:])
        rollout = rolloutd.Rollout(response_ids=[7], logprobs=[logprob_of(path)], model_step=step)
        rollouts = [rollout] * GROUP_SIZES[name]
        group = rolloutd.Group(
            task_name=name, prompt_ids=[5], row=row, data_source=PUT, rollouts=rollouts
        )
        request = pb.PutGroupsRequest(request_id=str(row))
        request.groups.add().ParseFromString(b"".join(write_group(group)))
        if repeat := bool(repeat and view.puts):
            request = pick(index, view.puts)
        try:
            response = self.buffer.call(self.run.puts.put(copy.deepcopy(request), wait_s=0))
        except rolloutd.BufferFull:
            assert not repeat
            return
        assert response.replayed == repeat
        if not repeat:
            view.puts.append(request)
            self.buffer.made[name].update(dict.fromkeys(TALLIES[:2], len(rollouts)))
        self.settle()

    @rule(
        name=st.sampled_from(["", "a", "b"]),
        change=st.fixed_dictionaries({}, optional=STEERABLE),
        weight=st.sampled_from([1, 0.1, 3]),
    )
    def steer(self, name, change, weight):
        own = {"production": change}
        patch = ConfigPatch(**{"tasks": [own | {"name": name, "weight": weight}]} if name else own)
        self.buffer.call(self.run.control.steer(patch))
        self.view.steered[name] = self.view.steered.get(name, {}) | change
        self.settle()

    @rule(
        action=st.sampled_from(["requeue", "requeue", "delete"]),
        statuses=st.sets(st.sampled_from(sorted(Status)), min_size=1),
    )
    def edit(self, action, statuses):
        query = syntax.parse({"status": {"$in": [status.value for status in statuses]}})
        self.buffer.call(self.run.groups.edit(query, action, dry_run=False))
        self.settle()


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_random_histories_keep_every_promise(start_redis, tmp_path, model, monkeypatch):
    monkeypatch.setattr("rolloutd.buffer.rules.rejected.GROUPS_KEPT", 1)
    redis_url, seen = start_redis(), Counter()
    write_rows(tmp_path / "rows.jsonl", questions(ROWS))
    search = settings(
        max_examples=80,
        stateful_step_count=40,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )

    with asyncio.Runner() as runner:
        run_state_machine_as_test(
            lambda: Run(runner, redis_url, tmp_path, model, seen), settings=search
        )

    reached = {
        *("recalls", "voided leases", "two busy services", "mixed steps", "masked tokens"),
        *("delivered after expiry or restart", "delivered from outside", "evaluations", "resumes"),
        *(
            "leases held through a rewind",
            "leases held through an update",
            "prompts drawn again by start",
            "exhausted with prompts undelivered",
            *Status,
        ),
    }
    assert reached <= set(+seen), "the search must reach every corner that it is meant to check"
