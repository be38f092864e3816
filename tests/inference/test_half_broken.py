"""Engines that answer probes, and still fail, crawl or crash on what they are asked to generate."""

import urllib.request

import pytest

import rolloutd
from rolloutd.core.pace import is_slow, typical
from rolloutd.v1.worker_pb2 import Pace
from tests.support.cluster import free_port, rows_of, task
from tests.support.loop import until

ALWAYS = 10**9
POISON = 200
BROKEN = {
    "errors": {"fail_requests": ALWAYS},
    "dropped connections": {"drop_requests": ALWAYS},
    "null logprobs": {"null_logprobs": True},
    "no tokens": {"empty_requests": ALWAYS},
}
LAYOUTS = ["one service", "a service for each"]


def start(cluster, layout, count, *tasks, simulator=None, inference=None, **production):
    cluster.start(*tasks, workers=0, inference=inference, **production)
    simulators = [cluster.add_simulator(**simulator or {}) for _ in range(count)]
    for own in [simulators] if layout == "one service" else [[s] for s in simulators]:
        cluster.start_inference(*own)
    cluster.until_ready(count)
    return simulators


def status_of(cluster, simulator):
    [worker] = [w for w in cluster.client.status().workers if w.name.endswith(f":{simulator.port}")]
    return worker


def until_set_aside(cluster, simulator):
    return until(lambda: (w := status_of(cluster, simulator)).state == "failed" and w.error)


def poisoned(count, row):
    return task(rows=[{"prompt": [10 + n, POISON if n == row else 9]} for n in range(count)])


@pytest.mark.sweep
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("fault", BROKEN)
def test_a_failing_engine_is_set_aside_and_costs_no_prompt(cluster, layout, fault):
    broken, *_ = start(cluster, layout, 4)
    broken.faults(**BROKEN[fault])

    batches = [cluster.step(1, size=16)]
    assert "set aside, as it fails even a trial request" in until_set_aside(cluster, broken)
    batches.append(cluster.step(2, size=16))

    assert sorted(row for batch in batches for row in rows_of(batch)) == list(range(32))
    assert [batch.stats.failed_samples for batch in batches] == [0, 0]

    broken.faults()
    cluster.until_ready(4)
    sent = len(broken.requests)
    cluster.step(3, size=16)
    assert len(broken.requests) > sent


def test_the_metrics_name_a_worker_that_is_set_aside(cluster):
    port = free_port()
    broken, sound = start(cluster, "one service", 2, inference={"http_port": port})
    broken.faults(fail_requests=ALWAYS)
    cluster.batch(1, size=16)
    until_set_aside(cluster, broken)

    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=20) as reply:
        metrics = reply.read().decode()

    for simulator, value in (broken, 1.0), (sound, 0.0):
        name = status_of(cluster, simulator).name
        assert f'rolloutd_worker_set_aside{{worker="{name}"}} {value}' in metrics


def test_when_the_only_engine_fails_the_call_names_it_and_the_prompts_wait(cluster):
    cluster.start(stall_timeout_s=2)
    cluster.simulator.faults(null_logprobs=True)

    with pytest.raises(rolloutd.Stalled, match=rf"{cluster.simulator.port}: set aside.*null"):
        cluster.batch(1, size=4)

    cluster.simulator.faults()
    cluster.until_ready(1)
    assert sorted(rows_of(cluster.batch(1, size=4))) == [0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_prompt_that_fails_everywhere_fails_and_takes_no_worker_with_it(cluster, layout, caplog):
    simulators = start(cluster, layout, 3, poisoned(20, row=1))
    for simulator in simulators:
        simulator.faults(fail_on_token=POISON)

    batch = cluster.batch(1, size=4)

    assert sorted(rows_of(batch)) == [0, 2, 3, 4]
    assert "failed 5 times: SGLang answered 500" in cluster.stored()[2]["error"]
    assert sum(any(POISON in r["input_ids"] for r in s.requests) for s in simulators) >= 2
    assert "set aside" not in caplog.text


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_prompt_that_only_one_engine_fails_on_is_generated_by_another(cluster, layout):
    rows = [{"prompt": [10 + n, POISON]} for n in range(20)]
    picky, _ = start(cluster, layout, 2, task(rows=rows))
    picky.faults(fail_on_token=POISON)

    batch = cluster.batch(1, size=6)

    assert (sorted(rows_of(batch)), batch.stats.failed_samples) == (list(range(6)), 0)
    assert any(POISON in request["input_ids"] for request in picky.requests)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_prompt_that_crashes_engines_is_stopped_at_the_third(cluster, layout):
    simulators = start(cluster, layout, 5, poisoned(20, row=1))
    for simulator in simulators:
        simulator.faults(crash_on_token=POISON)
    call, dead = cluster.batch_later(1, size=8), set()

    def bury_the_crashed():
        for simulator in {s for s in simulators if s.state.crashed.is_set()} - dead:
            dead.add(simulator)
            simulator.stop()
        return call.done()

    until(bury_the_crashed)

    assert sorted(rows_of(call.result())) == [0, *range(2, 9)]
    assert "seems to crash the engine: 3 workers died" in cluster.stored()[2]["error"]
    assert len(dead) == 3


def test_a_sound_group_that_outlives_two_workers_is_not_blamed(cluster):
    simulators = start(cluster, "one service", 3, task(group_size=1))
    for simulator in simulators:
        simulator.faults(hold_all_at=3)
    call = cluster.batch_later(1, size=1)

    for _ in range(2):
        holder = until(lambda: next((s for s in simulators if s.state.engine.held), None))
        simulators.remove(holder)
        holder.stop()
    simulators[0].faults()

    assert rows_of(call.result()) == [0]
    cluster.check_tokens(call.result())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rollouts_leave_a_slow_engine_with_their_tokens(cluster, layout):
    long = task(sampling={"max_tokens": 600, "min_tokens": 600})
    slow, *_ = start(cluster, layout, 4, long, simulator={"speedup": 10})
    slow.faults(slowdown=200)  # At that rate the batch would take over a minute.

    batch = cluster.step(1, size=8)

    assert "set aside, as it is slow" in until_set_aside(cluster, slow)
    assert (sorted(rows_of(batch)), batch.stats.discarded_tokens) == (list(range(8)), 0)
    assert slow.state.engine.generated_tokens > 0

    slow.faults()
    cluster.until_ready(4, timeout=60)


def test_a_slow_engine_serves_again_when_no_other_is_left(cluster):
    long = task(sampling={"max_tokens": 300, "min_tokens": 300})
    slow, fast = start(cluster, "one service", 2, long)
    slow.faults(slowdown=150)
    cluster.batch(1, size=4)
    until_set_aside(cluster, slow)

    fast.stop()

    until(lambda: status_of(cluster, slow).state == "ready")


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        (Pace(tokens_per_s=5, requests=8), True),
        (Pace(tokens_per_s=40, requests=8), False),
        (Pace(tokens_per_s=15, requests=256), False),  # It is only busy.
        (Pace(), False),
    ],
)
def test_slow_means_slow_for_its_load(own, expected):
    others = typical([own, Pace(), Pace(tokens_per_s=100, requests=8)])

    assert is_slow(own, others, factor=5) is expected


def test_a_lone_worker_is_never_set_aside_for_being_slow(cluster, caplog):
    cluster.start(stall_timeout_s=4)
    cluster.step(1)
    cluster.simulator.faults(hold_all_at=0)

    with pytest.raises(rolloutd.Stalled, match="2 more groups"):
        cluster.batch(2)

    assert "set aside" not in caplog.text
