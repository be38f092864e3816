"""Commits are atomic, fenced and safe to repeat."""

import json

import pytest
from redis import Redis as SyncRedis

from rolloutd.buffer.rules import lifecycle
from rolloutd.buffer.store.connection import StoreError, connect
from rolloutd.buffer.store.store import Store
from rolloutd.config import Config
from rolloutd.errors import SetupError
from tests.support.audit import audit
from tests.support.cluster import rows_of
from tests.support.loop import Proxy, until


@pytest.fixture
def config(request):
    return Config(run=request.node.name[:60], model="m", tasks=[{"dataset": "unused"}])


@pytest.fixture
async def redis(redis_url):
    async with connect(redis_url) as redis:
        yield redis


async def lead(redis, config):
    store = Store(redis, config)
    assert await store.acquire()
    return store, await store.load()


def add(ledger, prompt=b"prompt"):
    return lifecycle.add(ledger, "default", prompt, [1, 2], now=0)


async def test_a_process_that_lost_the_lease_changes_nothing(redis, config):
    old, old_ledger = await lead(redis, config)
    assert not await Store(redis, config).acquire()
    await redis.delete(f"rolloutd:{{{config.run}}}:owner")
    new, ledger = await lead(redis, config)
    group = add(ledger, b"the new owner's")
    await new.commit(ledger)

    assert add(old_ledger, b"the old owner's").group_id == group.group_id
    with pytest.raises(StoreError, match="no longer holds"):
        await old.commit(old_ledger)
    with pytest.raises(StoreError, match="ran out"):
        await old.renew()

    assert (await new.load()).groups == {1: group}
    assert (await new.read_payloads([group]))[0][group.prompt] == b"the new owner's"


async def test_a_commit_whose_reply_is_lost_is_applied_once(redis_url, config):
    proxy = Proxy(int(redis_url.rpartition(":")[2]))
    async with proxy.serve() as port, connect(f"redis://127.0.0.1:{port}") as redis:
        store, ledger = await lead(redis, config)
        group = add(ledger)
        await store.commit(ledger)
        lifecycle.lease(ledger, group, "service", now=0)
        proxy.drop_reply_to = b"EXEC"

        await store.commit(ledger)

        assert proxy.connections == 2
        assert audit(redis_url, config.run)[1]["status"] == "running"


async def test_a_commit_that_does_not_fit_redis_writes_nothing(redis, config):
    store, ledger = await lead(redis, config)
    groups = [add(ledger), add(ledger)]
    await store.commit(ledger)
    await redis.zrem(f"rolloutd:{{{config.run}}}:status:default:init", 2)
    for group in groups:
        lifecycle.lease(ledger, group, "service", now=0)

    with pytest.raises(StoreError, match="group 2 is not in"):
        await store.commit(ledger)

    assert list((await store.load()).groups.values()) == groups


async def test_one_commit_can_hold_20000_groups_with_large_ids(redis, redis_url, config):
    store, ledger = await lead(redis, config)
    ledger.run.last_group_id = 2**53 - 30_000
    groups = {group.group_id: group for group in (add(ledger) for _ in range(20_000))}
    await store.commit(ledger)
    assert (await store.load()).groups == groups

    for group_id in groups:
        ledger.delete(group_id)
    await store.commit(ledger)

    assert audit(redis_url, config.run) == {}


async def test_a_newer_format_is_refused(redis, config):
    await redis.set(f"rolloutd:{{{config.run}}}:run", json.dumps({"format_version": 2}))

    with pytest.raises(SetupError, match="in format 2"):
        await lead(redis, config)


def test_a_batch_is_on_the_replica_before_the_trainer_has_it(cluster, start_redis):
    cluster.redis_url = start_redis("--repl-diskless-sync-delay", "0")
    replica = start_redis("--replicaof", "127.0.0.1", cluster.redis_url.rpartition(":")[2])
    with SyncRedis.from_url(cluster.redis_url) as primary:
        until(lambda: primary.info("replication").get("slave0", {}).get("state") == "online")
        cluster.start()
        primary.config_resetstat()

        cluster.batch(1)

        assert primary.info("commandstats")["cmdstat_wait"]["calls"] == 1
    assert [group["status"] for group in audit(replica, cluster.run).values()] == ["archived"] * 2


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
