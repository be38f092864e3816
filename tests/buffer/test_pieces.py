"""Tokens go around the scheduler, and none is lost or left behind on the way."""

import asyncio
import threading

import pytest
import redis

import rolloutd
from rolloutd.buffer.api.grpc.piece_servicer import PieceServicer
from rolloutd.buffer.loop import nodes, sweeper
from rolloutd.buffer.store.pieces import Pieces
from rolloutd.inference.jobs.held import Jobs
from rolloutd.inference.piece_client import PieceClient
from tests.support.cluster import free_port, rollouts_of, rows_of, task
from tests.support.loop import until

LONG = task(sampling={"min_tokens": 10, "max_tokens": 200})
# Only the task has a short lease, as the buffer would lose its own on a busy machine.
STORED_OFTEN = LONG | {"production": {"lease_s": 1}}
AHEAD = {"strategy": "continuous", "max_staleness": 3}


@pytest.fixture
def store(cluster):
    with redis.Redis.from_url(cluster.redis_url, decode_responses=True) as store:
        yield store


@pytest.fixture
def unreported(monkeypatch):
    """As in a large fleet, the leader hears next to nothing of running groups."""
    monkeypatch.setattr(nodes, "_REPORTS_PER_S", 0)


def key_of(cluster, group):
    return f"rolloutd:{cluster.run}:pieces:{group['key']}"


def tokens(cluster):
    return [r.get("tokens", 0) for group in cluster.records().values() for r in group["rollouts"]]


def hold_one_group(cluster, store):
    """Gives the call, once each of the two rollouts has 5 tokens in Redis."""
    cluster.simulator.faults(hold_all_at=5)
    call = cluster.batch_later(1, size=1)
    cluster.simulator.until_held(2)
    until(lambda: store.hlen(key_of(cluster, cluster.records()[1])) == 4)  # With prompt and report.
    return call


def test_tokens_go_through_a_standby_and_through_the_leader_once_that_has_died(
    cluster, monkeypatch
):
    cluster.start(workers=0, max_staleness=None)
    cluster.start_buffer(buffer={"grpc_port": (port := free_port())})
    writers, write = [], Pieces.write

    async def noting(self, pieces, **options):
        if any("." in name for named in pieces.values() for name in named):  # Not only prompts.
            writers.append(self)
        await write(self, pieces, **options)

    monkeypatch.setattr(Pieces, "write", noting)
    both = f"{cluster.address},127.0.0.1:{port}"
    cluster.start_inference(cluster.add_simulator(), address=both)
    cluster.check_tokens(cluster.batch(1))
    (standby,) = set(writers)

    cluster.buffers.pop().stop()
    writers.clear()

    cluster.check_tokens(cluster.batch(2))
    assert writers
    assert standby not in writers


def test_an_update_touches_no_lease(cluster):
    cluster.start(LONG, **AHEAD)
    cluster.batch(1)
    cluster.simulator.faults(hold_all_at=5)
    cluster.batch(2)
    cluster.update(1)
    until(lambda: cluster.client.status().counts["running"] and cluster.simulator.state.engine.held)
    leases = {i: g["lease"]["token"] for i, g in cluster.records().items() if "lease" in g}

    cluster.update(2)

    assert leases.items() <= {
        (i, g["lease"]["token"]) for i, g in cluster.records().items() if "lease" in g
    }
    cluster.simulator.faults()
    for step in 3, 4, 5:
        cluster.check_tokens(cluster.batch(step))


def test_a_node_that_is_lost_leaves_the_tokens_that_the_leader_never_heard_of(
    cluster, store, proxy, unreported
):
    cluster.start(STORED_OFTEN, workers=0)
    cluster.start_inference(cluster.add_simulator(), address=proxy.address)
    call = hold_one_group(cluster, store)
    assert tokens(cluster) == [0, 0]

    proxy.refusing = True
    cluster.loop.call(proxy.cut)
    cluster.until_counts(aborted=1)

    assert tokens(cluster) == [5, 5]
    cluster.start_inference(other := cluster.add_simulator())
    cluster.check_tokens(batch := call.result())
    assert other.state.engine.generated_tokens == batch.stats.produced_tokens - 10


@pytest.mark.parametrize("reader", ["a checkpoint", "a look at the group"])
def test_those_tokens_are_in(cluster, store, unreported, reader):
    cluster.start(STORED_OFTEN)
    hold_one_group(cluster, store)

    if reader == "a checkpoint":
        cluster.client.save("now")
    else:
        cluster.api("GET", "groups/1")

    assert tokens(cluster) == [5, 5]


def test_pieces_that_redis_lost_before_they_were_reported_are_written_again(
    cluster, store, unreported
):
    cluster.start(STORED_OFTEN)
    call, group = hold_one_group(cluster, store), cluster.records()[1]
    key = key_of(cluster, group)
    store.hdel(key, *(set(store.hkeys(key)) - {group["prompt"]}))

    cluster.client.pause_produce()  # Its final report names them, as nothing has changed since.

    assert tokens(cluster) == [5, 5]
    cluster.stored()
    cluster.simulator.faults()
    cluster.client.continue_produce()
    cluster.check_tokens(call.result())


def test_a_piece_that_a_standby_cannot_find_is_read_from_the_leader(cluster, monkeypatch):
    monkeypatch.setattr("rolloutd.buffer.loop.fleet._SHORT_BYTES", 0)  # So that prompts are read.
    cluster.start(workers=0)
    read, readers = PieceServicer.ReadPieces, []

    async def blind(self, request):
        readers.append(self)
        reply = await read(self, request)
        reply.data[:] = [b""] * len(reply.data)
        return reply

    monkeypatch.setattr(PieceServicer, "ReadPieces", blind)  # The leader has bound the real one.
    cluster.start_buffer(buffer={"grpc_port": (port := free_port())})
    cluster.start_inference(cluster.add_simulator(), address=f"{cluster.address},127.0.0.1:{port}")

    assert cluster.batch(1).stats.failed_samples == 0
    assert readers


def test_a_job_that_parks_as_its_lease_is_voided_is_dropped(cluster, store, monkeypatch):
    cluster.start(STORED_OFTEN)
    hold_one_group(cluster, store)
    writing, jobs, settle = threading.Event(), [], Jobs.settle

    async def never(self, groups):
        if groups:
            writing.set()
            await asyncio.Future()

    def noting(self, lease):
        jobs.append(self.leased.get(lease.token))
        settle(self, lease)

    monkeypatch.setattr(PieceClient, "write", never)
    monkeypatch.setattr(Jobs, "settle", noting)
    pause = cluster.threads.submit(cluster.client.pause_produce)
    until(writing.is_set)

    cluster.api("POST", "groups/delete", {"where": {"group_id": 1}, "confirm": True})

    pause.result()
    job = until(lambda: jobs)[0]
    assert job.parked
    until(lambda: job.interrupt.is_set)


def test_a_batch_whose_pieces_are_gone_says_so_and_the_run_can_go_back(cluster, store):
    cluster.start()
    cluster.batch(1)
    group = cluster.records()[1]
    store.hdel(key_of(cluster, group), group["rollouts"][0]["payload"])

    with pytest.raises(rolloutd.Conflict, match=r"batch 1 is damaged.*group 1.*start\("):
        cluster.batch(1)

    cluster.client.start()
    assert rows_of(cluster.batch(1)) == [0, 1]


def test_a_run_without_faults_leaves_nothing_for_the_collector(cluster):
    cluster.start(LONG, strategy="async", over_sample_threshold=1, retain_batches=1)

    for step in range(1, 5):
        assert rollouts_of(cluster.step(step))

    until(lambda: not cluster.unnamed())


def test_pieces_that_no_record_names_are_collected(cluster, store, monkeypatch, unreported):
    monkeypatch.setattr(sweeper, "COLLECT_EVERY_S", 0.05)
    cluster.start(STORED_OFTEN)
    call, key = hold_one_group(cluster, store), key_of(cluster, cluster.records()[1])
    running = set(store.hkeys(key))

    store.hset(key, "of-a-void-lease", "x")
    store.hset(f"rolloutd:{cluster.run}:pieces:7-gone", "late", "x")

    until(lambda: not cluster.unnamed())
    assert set(store.hkeys(key)) == running
    cluster.simulator.faults()
    cluster.check_tokens(call.result())
