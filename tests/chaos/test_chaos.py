"""CHAOS_FAULTS and CHAOS_SEED choose each run's schedule. Run with -s to see the report.

However few the faults, the run on a Redis Cluster kills each kind of process.
"""

import contextlib
import os
import random
import re
import signal
import statistics
import time
from collections import defaultdict

import pytest

import rolloutd
from tests.chaos.checker import check, leaked_pieces, read_journal
from tests.chaos.world import LEASE_S, LOAD_TIMEOUT_S, World
from tests.support.loop import until
from tests.support.redis_cluster import RedisCluster

pytestmark = [pytest.mark.chaos, pytest.mark.timeout(3600)]

FAULTS = int(os.environ.get("CHAOS_FAULTS", 100))
SEED = int(os.environ.get("CHAOS_SEED", 1))
RECOVERY_TIMEOUT_S = 90

PROCESSES = ("worker", "inference", "buffer", "standby", "redis", "trainer")
REDIS_NODES = ("primary of the records", "other primary", "replica")
LINKS = ("buffer-redis", "trainer-buffer", "inference-buffer", "inference-worker")
ENGINE_FAULTS = (
    {"fail_requests": 10**9},
    {"null_logprobs": True},
    {"empty_requests": 10**9},
    {"slowdown": 50},
)
KINDS = [
    *(("kill", target) for target in PROCESSES),
    *(("freeze", target) for target in PROCESSES),
    *(("cut", link) for link in LINKS),
    *(("half-broken engine", fault) for fault in ENGINE_FAULTS),
    ("hung load", "worker"),
    *(("outage", target) for target in ("grader", "teacher", "busy grader")),
    ("raising agent", "inference"),
    *(("clock step", target) for target in ("inference", "buffer", "trainer")),
]

CLUSTER_KILLS = [("kill", target) for target in (*PROCESSES, *REDIS_NODES) if target != "redis"]
CLUSTER_KINDS = [
    *(kind for kind in KINDS if kind[1] != "redis"),
    *((action, node) for action in ("kill", "restart", "freeze") for node in REDIS_NODES),
    ("resharding", "records"),
    ("resharding", "pieces"),
]


def inject(world, action, target, draw):
    if action == "resharding":
        return reshard(world.shards, target, draw)
    if target in REDIS_NODES:
        return strike_redis_node(world.shards, action, target, draw)
    if action == "cut":
        return world.cut(target)
    if action == "half-broken engine":
        return break_engine(world, f"worker{draw.randrange(2)}", target, draw.uniform(1, 5))
    if action == "hung load":
        seconds = draw.uniform(0.5, 1.5) * LOAD_TIMEOUT_S
        return break_engine(world, f"worker{draw.randrange(2)}", {"hang_updates": True}, seconds)
    if action == "outage":
        return take_down(world, target, draw.uniform(2, 6))
    if action == "raising agent":
        return let_agents_raise(world)
    name = {"worker": f"worker{draw.randrange(2)}", "inference": f"inference{draw.randrange(2)}"}
    name = (name | {"buffer": world.leader(), "standby": world.standby()}).get(target, target)
    if action == "clock step":
        return world.clocks[name].step(draw.choice((-3600, 3600)))
    if action == "kill":
        return world.signal(name, signal.SIGKILL)
    world.signal(name, signal.SIGSTOP)
    time.sleep(draw.uniform(0.5, 2) * LEASE_S)  # Mostly for longer than its lease.
    return world.signal(name, signal.SIGCONT)


def strike_redis_node(shards, action, target, draw):
    """One at a time. A shard may lose writes if it fails while it has no replica in step."""
    shards.wait_until_whole()
    of_records, primaries = shards.shard_of("{chaos}")[0], set(shards.primaries())
    ports = {
        "primary of the records": {of_records},
        "other primary": primaries - {of_records},
        "replica": set(shards.ports) - primaries,
    }
    port = draw.choice(sorted(ports[target]))
    if action == "freeze":
        shards.processes[port].send_signal(signal.SIGSTOP)
        time.sleep(draw.uniform(0.5, 3) * LEASE_S)  # Mostly until it has been replaced.
        return shards.processes[port].send_signal(signal.SIGCONT)
    shards.kill(port)
    if action == "kill":  # Otherwise it is back before the cluster has missed it.
        time.sleep(LEASE_S)
        until(lambda: len(shards.primaries()) == len(primaries), RECOVERY_TIMEOUT_S)
    return shards.start(port)


def reshard(shards, target, draw):
    """Moves slots that are in use, and lingers while their keys are on two shards."""
    shards.wait_until_whole()
    port = shards.shard_of("{chaos}")[0] if target == "records" else draw.choice(shards.primaries())
    keys = shards.ask(port, "KEYS", "*{chaos}*" if target == "records" else "*:pieces:*")
    for key in draw.sample(keys, min(len(keys), 1 if target == "records" else 3)):
        ends = shards.begin_move(key)
        shards.move_keys(*ends, key)
        time.sleep(draw.uniform(0, 1))
        shards.finish_move(key, *ends)


def break_engine(world, worker, faults, seconds):
    until(lambda: world.set_faults(worker, faults), RECOVERY_TIMEOUT_S)
    time.sleep(seconds)
    until(lambda: world.set_faults(worker, {}), RECOVERY_TIMEOUT_S)


def take_down(world, name, seconds):
    if name == "busy grader":
        (world.folder / "busy").touch()
    else:
        world.kept_down.add(name)
        world.signal(name, signal.SIGKILL)
    time.sleep(seconds)
    (world.folder / "busy").unlink(missing_ok=True)
    world.kept_down.clear()


def let_agents_raise(world):
    """Until at least one has."""
    count = world.replacements()
    (world.folder / "misbehave").touch()
    until(lambda: world.requeue_misbehaved() and world.replacements() > count, RECOVERY_TIMEOUT_S)
    (world.folder / "misbehave").unlink()


def last_step(world):
    return max((int(path.name[:6]) for path in (world.folder / "journal").iterdir()), default=0)


def until_next_batch(world):
    step = last_step(world)
    until(lambda: last_step(world) > step or (world.folder / "errors").exists(), RECOVERY_TIMEOUT_S)


@pytest.mark.parametrize(("strategy", "bound"), [("sync", 0), ("async", 1), ("continuous", 2)])
def test_no_prompt_is_lost_or_repeated_and_no_token_is_out_of_place(
    tmp_path, loop, strategy, bound
):
    draw = random.Random(f"{SEED} {strategy}")
    world = World(tmp_path, loop, {"strategy": strategy, "max_staleness": bound})
    survive(world, strategy, bound, schedule_of(KINDS, FAULTS, draw), draw)


def test_nor_on_a_redis_cluster(tmp_path, loop):
    draw = random.Random(f"{SEED} cluster")
    schedule = draw.sample(CLUSTER_KILLS, len(CLUSTER_KILLS))
    schedule += schedule_of(CLUSTER_KINDS, FAULTS - len(schedule), draw)

    with RedisCluster(tmp_path, node_timeout_ms=LEASE_S * 1000) as shards:
        world = World(tmp_path, loop, {"strategy": "continuous", "max_staleness": 2}, shards=shards)
        survive(world, "continuous, on a cluster", 2, schedule, draw)


def schedule_of(kinds, count, draw):
    rounds = (draw.sample(kinds, len(kinds)) for _ in range(count // len(kinds) + 1))
    return [kind for one in rounds for kind in one][:count]


def survive(world, title, bound, schedule, draw):
    folder, ended = world.folder, defaultdict(list)
    with contextlib.closing(world):
        until_next_batch(world)
        for action, target in schedule:
            time.sleep(draw.uniform(0, 1))  # Any moment of a step.
            inject(world, action, target, draw)
            if draw.random() < 0.7:  # Otherwise the next fault strikes during the recovery.
                ended[action].append(time.monotonic())
                until_next_batch(world)
        for _ in range(3):
            until_next_batch(world)
            until(world.requeue_misbehaved, RECOVERY_TIMEOUT_S)
        world.wind_down()
        urls = world.redis_urls()
        with world.one_more_term():
            until(lambda: world.is_leading("buffer0"), RECOVERY_TIMEOUT_S)
            deadline = time.monotonic() + RECOVERY_TIMEOUT_S
            while (leaked := leaked_pieces(urls)) and time.monotonic() < deadline:
                time.sleep(0.1)
        found, generated = check(folder, urls, bound), world.generated_tokens()

    arrivals = [min(copy["at"] for copy in copies) for copies in read_journal(folder).values()]
    lost = max(0, generated - found.accounted_tokens)
    faults = len(schedule)
    print(f"\n{title}: {faults} faults, {found.batches} batches, {len(found.problems)} problems")
    print(f"  {lost:,} of {generated:,} tokens were generated again ({lost / generated:.1%})")
    logs = "".join(log.read_text() for log in folder.glob("[bi]*.log"))
    set_aside = logs.count("is set aside")
    print(f"  {set_aside} workers were set aside, and {len(world.misbehaved)} groups requeued")
    print(f"  {world.replacements()} rollouts were replaced, as their agent raised")
    for action, moments in sorted(ended.items()):
        waits = [
            min((at for at in arrivals if at > moment), default=moment) - moment
            for moment in moments
        ]
        median = statistics.median(waits)
        print(
            f"  next batch after each {action}: median {median:.1f} s, longest {max(waits):.1f} s"
        )
    assert found.problems == []
    assert leaked == {}
    assert "Traceback" not in logs
    assert not re.search("replaces a rollout: the (judge|teacher)", logs), "an outage is no failure"


def test_the_checker_fails_when_fencing_is_broken(tmp_path, loop):
    production = {"strategy": "async", "max_staleness": 1}

    with contextlib.closing(World(tmp_path, loop, production, "tests.chaos.unfenced")) as world:
        until_next_batch(world)
        old = world.leader()
        world.signal(old, signal.SIGSTOP)
        for _ in range(3):
            until_next_batch(world)
        world.signal({"buffer0": "buffer1", "buffer1": "buffer0"}[old], signal.SIGKILL)
        world.signal(old, signal.SIGCONT)  # It believes that it still leads.
        with rolloutd.Client(world.addresses[old]) as deposed:
            deposed.pause_produce()  # A commit, which fencing would refuse.
        world.wind_down()
        found = check(tmp_path, world.redis_urls(), max_staleness=1)

    print("\nwith fencing broken:", *found.problems[:8], sep="\n  ")
    assert any("Redis has lost the batches" in problem for problem in found.problems)
