"""The fleet's shortcuts give what a look at every service or every pair would."""

import asyncio
import random

import numpy as np
import pytest

from rolloutd.buffer.loop.agreement import count_backers
from rolloutd.buffer.loop.fleet import Fleet
from rolloutd.buffer.loop.nodes import lease_of
from rolloutd.buffer.rules import lifecycle
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import Prompt, RunRecord, Weights
from rolloutd.config import Config
from rolloutd.v1 import worker_pb2 as pb
from rolloutd.v1.buffer_pb2 import WorkerStatus


@pytest.fixture
def ledger():
    return Ledger(Config(model="m", tasks=[{"name": "t"}]), RunRecord(Weights(0, "v", "")))


def greet(fleet, name, capacity, leases=()):
    status = WorkerStatus(name=name, state="ready", weights_version="v")
    request = pb.WorkRequest(
        hello=pb.Hello(service_id=name, leases=leases),
        workers=[pb.WorkerClaim(status=status, capacity=capacity)],
    )
    fleet.receive(name, asyncio.Queue(), request)


def lease(ledger, name, rollouts=1):
    group = lifecycle.add(ledger, "t", Prompt(b"", list(range(rollouts)), tokens=1), 0)
    return lifecycle.lease(ledger, group, name, 0)


@pytest.mark.parametrize("seed", range(5))
def test_the_roomiest_service_is_the_least_loaded_one_with_room(ledger, seed):
    chance, fleet = random.Random(seed), Fleet(ledger, 0)
    capacities = {f"s{number}": chance.randrange(12) for number in range(8)}
    for name, capacity in capacities.items():
        greet(fleet, name, capacity)

    for _ in range(5):
        fleet.listen(0)
        for group in chance.sample(ledger.running(), len(ledger.running()) // 2):
            lifecycle.release(ledger, group, 0)
        while usage := {n: ledger.load[n] / c for n, c in capacities.items() if ledger.load[n] < c}:
            best = min(usage, key=usage.get)
            assert fleet.roomiest("t").service_id == best
            lease(ledger, chance.choice([best, *capacities]), chance.randint(1, 3))
        assert fleet.roomiest("t") is None


def test_a_hello_takes_back_only_the_leases_that_its_service_has_lost(ledger):
    kept, lost, others = (lease(ledger, name) for name in ("a", "a", "b"))
    fleet = Fleet(ledger, 0)

    greet(fleet, "a", 1, [lease_of(kept)])
    assert fleet.listen(0) == ([], [lost])
    fleet.absorb([], 0, {})

    assert ledger.running() == [kept, others]
    assert (ledger.leased_to("a"), ledger.leased_to("b")) == ([kept], [others])


@pytest.mark.parametrize("spread", [0, 0.1, 0.3, 0.6, 3])
def test_backers_are_counted_as_if_every_pair_were_compared(spread):
    chance = np.random.default_rng(0)
    rows = chance.normal(size=(60, 7)) * spread * chance.random((60, 1))
    rows[:5] -= 9

    pairs = np.abs(rows[:, None] - rows).mean(axis=2) <= 0.5

    assert count_backers(rows, 0.5).tolist() == pairs.sum(axis=1).tolist()
