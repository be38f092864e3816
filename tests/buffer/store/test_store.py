"""Commits are atomic, fenced and safe to repeat."""

import json
import random
import secrets
import time

import grpc
import pytest
from msgspec.structs import replace
from redis import Redis as SyncRedis

from rolloutd.buffer.loop.sweeper import Sweeper
from rolloutd.buffer.rules import lifecycle, reports, snapshots
from rolloutd.buffer.state.prompt_table import Staged
from rolloutd.buffer.state.records import Prompt
from rolloutd.buffer.state.status import Status
from rolloutd.buffer.store.connection import StoreError, connect
from rolloutd.buffer.store.store import Store
from rolloutd.config import Config
from rolloutd.errors import SetupError
from rolloutd.v1 import rollout_pb2
from rolloutd.v1.buffer_pb2 import ProduceBatchRequest
from rolloutd.v1.buffer_pb2_grpc import BufferServiceStub
from tests.support.audit import Idle, audit
from tests.support.cluster import rows_of, task
from tests.support.loop import Proxy, until
from tests.support.reports import report_of, reporter_for


@pytest.fixture
def config():
    """Nothing renews the lease here, so it must outlast the test."""
    settings = {"model": "m", "tasks": [{"dataset": "unused"}], "production": {"lease_s": 600}}
    return Config(run=secrets.token_hex(6), **settings)


@pytest.fixture
async def database(redis_url, config):
    async with connect(redis_url, config.run) as database:
        yield database


@pytest.fixture
def redis(database):
    return database.records


async def lead(database, config):
    store = Store(database, config)
    assert await store.lease.acquire()
    return store, await store.load()


def add(ledger, prompt=b"prompt"):
    return lifecycle.add(ledger, "default", Prompt(prompt, [1, 2]), now=0)


async def test_a_process_that_lost_the_lease_changes_nothing(database, redis, redis_url, config):
    old, old_ledger = await lead(database, config)
    assert not await Store(database, config).lease.acquire()
    await redis.delete(f"rolloutd:{{{config.run}}}:owner")
    new, ledger = await lead(database, config)
    group = add(ledger, b"the new owner's")
    await new.commit(ledger)

    assert add(old_ledger, b"the old owner's").group_id == group.group_id
    with pytest.raises(StoreError, match="no longer holds"):
        await old.commit(old_ledger)
    with pytest.raises(StoreError, match="ran out"):
        await old.lease.renew()

    assert (await new.load()).groups == {1: group}
    assert (await new.pieces.read([group]))[0][group.prompt] == b"the new owner's"
    assert list(audit(redis_url, config.run)) == [1]


async def test_a_commit_whose_reply_is_lost_is_applied_once(redis_url, config):
    proxy = Proxy(int(redis_url.rpartition(":")[2]))
    async with proxy.serve() as port, connect(f"redis://127.0.0.1:{port}", config.run) as database:
        store, ledger = await lead(database, config)
        group = add(ledger)
        await store.commit(ledger)
        lifecycle.lease(ledger, group, "service", now=0)
        proxy.drop_reply_to = b":running"

        await store.commit(ledger)

        assert proxy.connections == 2
        assert audit(redis_url, config.run)[1]["status"] == "running"


async def test_a_commit_that_does_not_fit_redis_writes_nothing(database, redis, config):
    store, ledger = await lead(database, config)
    groups = [add(ledger), add(ledger)]
    await store.commit(ledger)
    await redis.zrem(f"rolloutd:{{{config.run}}}:status:default:init", 2)
    for group in groups:
        lifecycle.lease(ledger, group, "service", now=0)

    with pytest.raises(StoreError, match="group 2 is not in"):
        await store.commit(ledger)

    assert (await store.load()).groups == {group.group_id: group for group in groups}


@pytest.mark.slow
async def test_20000_groups_expire_are_requeued_and_are_restored(
    database, redis, redis_url, config
):
    store, ledger = await lead(database, config)
    ledger.run.last_group_id = ledger.run.last_rollout_id = 2**53 - 30_000
    pieces = {}
    for _ in range(20_000):
        group = lifecycle.lease(
            ledger, lifecycle.add(ledger, "default", Prompt(b"", [1]), 0), "s", now=0
        )
        rollout = rollout_pb2.Rollout(
            rollout_id=group.rollouts[0].rollout_id,
            response_ids=b"four",
            response_model_steps={"values": [0], "lengths": [1]},
        )
        report, written = report_of(reporter_for(group), [rollout], final=True)
        reports.apply_report(ledger, report, 0)
        pieces |= written

    await store.pieces.write(pieces)

    async def stored_as(status):
        await store.commit(ledger)
        return await redis.zcard(f"rolloutd:{{{config.run}}}:status:default:{status}")

    assert await stored_as(Status.ABORTED) == 20_000
    ledger.run.train_step = 1
    lifecycle.expire(ledger)
    assert await stored_as(Status.EXPIRED) == 20_000
    cut = snapshots.take_snapshot(ledger, None, now=0)
    for group in cut.groups:
        lifecycle.requeue(ledger, group)
    assert await stored_as(Status.INIT) == 20_000
    list(snapshots.restore(ledger, cut, Staged(), ledger.run.weights, ""))
    assert await stored_as(Status.EXPIRED) == 20_000

    assert (await store.load()).groups == {group.group_id: group for group in cut.groups}
    assert max(audit(redis_url, config.run)) == 2**53 - 10_000


MIB = 1 << 20


def add_large(ledger):
    """24 MiB, in one group of 12 and twelve groups of 1."""
    small = [add(ledger, bytes([n]) * MIB) for n in range(12)]
    group = lifecycle.add(ledger, "default", Prompt(b"", list(range(1, 13))), now=0)
    rollouts = tuple(ledger.stage_rollout(group.key, r, bytes(MIB)) for r in group.rollouts)
    return [*small, ledger.put(replace(group, rollouts=rollouts))]


@pytest.mark.parametrize("maxmemory", ["0", "1"], ids=["with room", "full"])
async def test_a_commit_may_be_larger_than_the_query_buffer(start_redis, config, maxmemory):
    url = start_redis("--client-query-buffer-limit", "8mb", "--maxmemory", maxmemory)
    async with connect(url, config.run) as database:
        store, ledger = await lead(database, config)
        groups = add_large(ledger)

        await store.commit(ledger)

        assert audit(url, config.run).keys() == ledger.groups.keys()
        stored = await store.pieces.read(groups)
        assert [sum(map(len, own.values())) // MIB for own in stored] == [1] * 12 + [12]


async def test_one_piece_that_is_too_large_names_the_setting(start_redis, config):
    async with connect(start_redis("--client-query-buffer-limit", "2mb"), config.run) as database:
        store, ledger = await lead(database, config)
        add(ledger, bytes(16 * MIB))

        with pytest.raises(StoreError, match=r"16 MiB.*client-query-buffer-limit"):
            await store.commit(ledger)


async def test_a_process_that_lost_the_lease_collects_nothing(database, redis, redis_url, config):
    old, old_ledger = await lead(database, config)
    await old.commit(old_ledger)
    await redis.delete(f"rolloutd:{{{config.run}}}:owner")
    new, ledger = await lead(database, config)
    add(ledger)
    await new.commit(ledger)
    sweeper = Sweeper(old, old_ledger, Idle())

    with pytest.raises(StoreError, match="ran out"):
        await sweeper.collect()
    await sweeper.sweep()

    assert list(audit(redis_url, config.run)) == [1]


async def test_pieces_stay_for_a_reader_who_saw_their_record(database, redis_url, config):
    store, ledger = await lead(database, config)
    sweeper, (early, late) = Sweeper(store, ledger, Idle()), (add(ledger), add(ledger))
    await store.commit(ledger)

    async def delete(group):
        ledger.delete(group.group_id)
        sweeper.note_commit(await store.commit(ledger), {})

    await delete(early)
    with sweeper.holds.hold():
        await delete(late)
        await sweeper.sweep()
        assert await store.pieces.keys() == {late.key}
    await sweeper.sweep()
    assert not await store.pieces.keys()


async def test_a_dead_holders_lease_ends_on_time_after_the_clock_of_redis_went_back(
    database, redis, config
):
    patient = Store(database, config)
    assert await patient.lease.acquire()
    owner = f"rolloutd:{{{config.run}}}:owner"
    await redis.pexpire(owner, 4_200_000)  # An expiry is a moment on the wall clock of Redis.
    hasty = config.replaced(production=config.production.model_copy(update={"lease_s": 1}))

    assert not await Store(database, hasty).lease.acquire()

    assert 300 < await redis.ttl(owner) <= 600


async def test_the_lease_in_an_embedded_redis_depends_on_no_clock(database, redis, config):
    store, owner = Store(database, config), f"rolloutd:{{{config.run}}}:owner"
    assert await store.lease.acquire(alone=True)
    await store.lease.renew()
    assert await redis.ttl(owner) == -1

    assert not await Store(
        database, config
    ).lease.acquire()  # Its data has moved to a shared Redis.

    assert 0 < await redis.ttl(owner) <= 600


async def test_a_newer_format_is_refused(database, redis, config):
    await redis.set(f"rolloutd:{{{config.run}}}:run", json.dumps({"format_version": 4}))

    with pytest.raises(SetupError, match="in format 4"):
        await lead(database, config)


def test_a_batch_is_on_the_replica_before_the_trainer_has_it(cluster, start_redis):
    cluster.redis_url = start_redis("--repl-diskless-sync-delay", "0")
    replica = start_redis("--replicaof", "127.0.0.1", cluster.redis_url.rpartition(":")[2])
    with SyncRedis.from_url(cluster.redis_url) as primary:
        until(lambda: primary.info("replication").get("slave0", {}).get("state") == "online")
        cluster.start()
        primary.config_resetstat()

        cluster.batch(1)

        assert primary.info("commandstats")["cmdstat_wait"]["calls"] >= 1
    assert [group["status"] for group in audit(replica, cluster.run).values()] == ["archived"] * 2


def test_a_batch_whose_commit_is_not_answered_is_taken_once(cluster):
    proxy = Proxy(int(cluster.redis_url.rpartition(":")[2]))
    port, serving = cluster.loop.enter(proxy.serve())
    cluster.configure(max_staleness=None)
    cluster.start_buffer(redis_url=f"redis://127.0.0.1:{port}")
    cluster.start_inference(cluster.add_simulator())
    proxy.drop_reply_to = b":archived"

    batches = [cluster.batch(1), cluster.batch(2)]

    assert proxy.drop_reply_to is None
    assert [(rows_of(b), b.stats.produced_samples) for b in batches] == [([0, 1], 4), ([2, 3], 4)]
    cluster.services.pop().stop()
    cluster.buffers.pop().stop()
    serving.stop()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:step 1 is a replay")
def test_200_cancelled_calls_lose_no_group_and_mix_up_no_reply(cluster):
    cluster.start(task(rows=1000), max_staleness=None)
    moments, step, rows = random.Random(1), 1, []

    with grpc.insecure_channel(cluster.address) as channel:
        for cancelled in range(1, 201):
            request = ProduceBatchRequest(batch_size=2, train_step=step)
            stream = BufferServiceStub(channel).ProduceBatch(request)
            time.sleep(moments.uniform(0, 0.012))  # The moment is the input of this test.
            stream.cancel()
            if cancelled % 4 == 0:
                cluster.check_tokens(batch := cluster.batch(step))
                assert batch.train_step == step
                step, rows = step + 1, rows + rows_of(batch)

    assert rows == list(range(100))
    assert len(cluster.simulator.requests) == 200


@pytest.mark.slow
def test_a_run_goes_on_after_redis_was_out_of_reach(cluster):
    proxy = Proxy(int(cluster.redis_url.rpartition(":")[2]))
    port, serving = cluster.loop.enter(proxy.serve())
    cluster.configure(lease_s=2)
    cluster.start_buffer(redis_url=f"redis://127.0.0.1:{port}")
    cluster.start_inference(cluster.add_simulator())
    cluster.simulator.faults(hold_all_at=2)
    call = cluster.batch_later(1)
    cluster.simulator.until_held(4)

    proxy.refusing, before = True, proxy.connections
    cluster.loop.call(proxy.cut)
    cluster.simulator.faults()
    until(lambda: proxy.connections > before + 12)  # More than the client's own retries.
    proxy.refusing = False

    assert rows_of(call.result()) == [0, 1]
    assert len(cluster.simulator.requests) == 4
    cluster.buffers.pop().stop()
    serving.stop()
