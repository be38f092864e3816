"""A worker takes rollouts until its slots or its memory would be full."""

import asyncio
import contextlib
import time
from types import SimpleNamespace

import pytest

import rolloutd
from rolloutd.config.task import Task
from rolloutd.inference.engines.base import ServerInfo
from rolloutd.inference.workers.admission import Admission, Allocation
from rolloutd.inference.workers.footprint import Footprint, TurnCost
from tests.support import long_agents
from tests.support.cluster import rollouts_of, task
from tests.support.loop import until

SMALL = {"max_total_tokens": long_agents.MEMORY_TOKENS, "median_tokens": 4, "speedup": 3}


def waits(seconds):
    return {"name": f"{__name__}:two_turns", "options": {"seconds": seconds}}


async def two_turns(context):
    await context.generate()
    await context.call(asyncio.sleep, context.options["seconds"])
    await context.reply("Again.")
    await context.generate()


def worker_of(cluster):
    return cluster.client.status().workers[0]


@pytest.mark.parametrize("max_concurrency", [None, 64])
def test_agents_find_their_turns_cached_unless_a_fixed_number_crowds_them(cluster, max_concurrency):
    cluster.start(long_agents.TASK, simulator=SMALL, inference={"max_concurrency": max_concurrency})

    share = long_agents.share_of_earlier_tokens_cached(cluster)

    assert share < 0.5 if max_concurrency else share > 0.8
    until(lambda: (worker_of(cluster).rollouts, worker_of(cluster).context_tokens) == (0, 0))
    assert (worker_of(cluster).cache_hit_rate > 0.5) is (max_concurrency is None)


def test_held_rollouts_live_through_updates_and_a_pause(cluster):
    production = {"strategy": "continuous", "max_staleness": None}
    spec = long_agents.TASK | {"group_size": 12}  # One group alone is too much for the memory.
    buffer = cluster.start(spec, simulator=SMALL, **production)
    call = cluster.batch_later(1, size=1)
    until(lambda: worker_of(cluster).held_rollouts)
    buffer.pause_produce()
    until(lambda: worker_of(cluster).rollouts == 0)
    buffer.continue_produce()
    call.result()
    until(lambda: any("tokens" in r for r in cluster.records()[2]["rollouts"]))
    cluster.update(1)

    cluster.check_tokens(batch := cluster.batch(2, size=1))
    assert batch.stats.discarded_tokens == 0
    assert {step for r in rollouts_of(batch) for step in r.response_model_steps} == {-1, 0, 1}


def test_slots_are_filled_while_others_wait_for_tools(cluster):
    production = {"strategy": "continuous", "max_staleness": None}
    cluster.start(task(agent=waits(0.3)), simulator={"max_running_requests": 4}, **production)

    call = cluster.batch_later(1, size=40)

    until(lambda: worker_of(cluster).rollouts > 12)
    call.result()
    assert worker_of(cluster).slots == 4


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("part", "spec"),
    [
        ("tools", task(agent=waits(600))),
        ("judges", task(judge={"name": "plugins:slow", "options": {"seconds": 20}})),
        ("engines", task()),
        ("trainer", task()),
    ],
)
def test_the_status_names_what_limits_the_run(cluster, part, spec):
    buffer = cluster.start(spec)
    cluster.simulator.faults(hold_all_at=1 if part == "engines" else None)
    assert buffer.status().limited_by == ""

    with contextlib.suppress(rolloutd.Timeout):
        cluster.batch(1, size=1, timeout=20 if part == "trainer" else 0.5)

    until(lambda: buffer.status().limited_by == part)
    assert cluster.metrics()["rolloutd_limited_by", part] == 1


def agents_on_paper(kv_cache_tokens):
    """A rollout is taken to reach 100 tokens."""
    footprint = Footprint(Task(agent="tool", sampling={"max_tokens": 100}))
    footprint.turn = TurnCost(request_s=60)
    admission = Admission([footprint], max_concurrency=None)
    admission.info = ServerInfo("", 1_000, max_running=100, cache_tokens=kv_cache_tokens)
    seats = [Allocation(footprint, group_id, own_tokens=10) for group_id in range(6)]
    for seat in seats:
        admission.join(seat)
    return admission, seats


async def test_the_youngest_are_held_and_go_on_in_the_order_of_their_age():
    admission, seats = agents_on_paper(kv_cache_tokens=350)
    assert [admission.may_go(seat) for seat in seats] == [True] * 3 + [False] * 3

    seats[0].own_tokens = seats[1].own_tokens = seats[2].own_tokens = 150
    assert [admission.may_go(seat) for seat in seats[:3]] == [True, True, False]
    holds = {n: asyncio.create_task(admission.hold(seats[n])) for n in (5, 2, 4, 3)}
    await asyncio.sleep(0)
    order = []
    for leaving in range(4):
        admission.leave(seats[leaving])
        order += [n for n in sorted(holds) if seats[n].let_in.is_set() and n not in order]

    await asyncio.gather(*holds.values())
    assert order == [2, 3, 4, 5]


async def test_an_idle_worker_makes_room_for_a_held_rollout():
    admission, seats = agents_on_paper(kv_cache_tokens=250)
    seats[0].footprint.turn = TurnCost(request_s=0.01)
    assert [admission.may_go(seat) for seat in seats[:3]] == [True, True, False]

    await asyncio.wait_for(admission.hold(seats[2]), 10)

    assert [admission.may_go(seat) for seat in seats[:3]] == [False, True, True]


async def test_a_worker_that_has_idled_for_a_turn_already_makes_room_at_once(monkeypatch):
    admission, seats = agents_on_paper(kv_cache_tokens=250)
    assert [admission.may_go(seat) for seat in seats[:3]] == [True, True, False]
    later = time.monotonic() + seats[0].footprint.turn.request_s
    monkeypatch.setattr(f"{Admission.__module__}.time", SimpleNamespace(monotonic=lambda: later))

    await asyncio.wait_for(admission.hold(seats[2]), 10)

    assert admission.may_go(seats[2])
