"""`Database` behaves alike on one server and on a cluster, also while the cluster changes."""

import asyncio
import secrets
import signal

import pytest
import redis
from redis.exceptions import OutOfMemoryError, RedisError, ResponseError

from rolloutd.buffer.rules import lifecycle
from rolloutd.buffer.state.records import Prompt, Receipt
from rolloutd.buffer.store.connection import StoreError, connect
from rolloutd.buffer.store.store import Store
from rolloutd.config import Config
from rolloutd.errors import SetupError
from tests.support.loop import until
from tests.support.redis_cluster import PASSWORD, RedisCluster

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def formed(tmp_path_factory):
    with RedisCluster(tmp_path_factory.mktemp("shards")) as shards:
        yield shards


@pytest.fixture
def shards(formed):
    yield formed
    for port in set(formed.ports) - formed.processes.keys():
        formed.start(port)
    formed.wait_until_whole()


@pytest.fixture
def own(tmp_path):
    """For a test that leaves the cluster beyond repair."""
    with RedisCluster(tmp_path) as shards:
        yield shards


@pytest.fixture(params=["one server", pytest.param("cluster", marks=slow)])
def url(request, redis_url):
    return request.getfixturevalue("shards").url if request.param == "cluster" else redis_url


@pytest.fixture
def keys():
    prefix = secrets.token_hex(4)
    return [f"{prefix}:{n}" for n in range(60)]


def writes(keys, name="piece"):
    return [("HSET", key, name, memoryview(key.encode())) for key in keys]


async def holds(database, keys, name="piece"):
    replies = await database.run([("HMGET", key, name, "absent") for key in keys])
    return replies == [[key.encode(), None] for key in keys]


async def test_replies_come_raw_and_in_order(url, keys):
    async with connect(url, "run") as database:
        assert await database.run([]) == []
        assert await database.run(writes(keys), durable=True) == [1] * len(keys)
        assert await holds(database, keys)
        script = "return redis.call('HGET', KEYS[1], ARGV[1])"
        commands = [("EVAL", script, 1, keys[0], "piece"), ("HKEYS", keys[1]), ("UNLINK", keys[1])]
        assert await database.run(commands) == [keys[0].encode(), [b"piece"], 1]

        found = {key async for part in database.scan(keys[0][:-1] + "*") for key in part}
        assert found == {key.encode() for key in keys if key != keys[1]}


async def test_neither_an_error_nor_a_cancellation_leaves_replies_for_the_next_call(url, keys):
    async with connect(url, "run") as database:
        await database.run(writes(keys))
        with pytest.raises(ResponseError, match="WRONGTYPE"):
            await database.run([("GET", keys[0]), *writes(keys)])
        for turns in range(20):
            call = asyncio.create_task(database.run(writes(keys), durable=True))
            for _ in range(turns):
                await asyncio.sleep(0)
            call.cancel()
            await asyncio.wait([call])
            assert await holds(database, keys)


async def test_one_full_primary_makes_the_database_full(url, keys):
    async with connect(url, "run") as database:
        assert not await database.is_full(0.9)
        await database.records.config_set("maxmemory", 1)
        try:
            assert await database.is_full(0.9)
            with pytest.raises(OutOfMemoryError):
                await database.run(writes(keys), durable=True)
        finally:
            await database.records.config_set("maxmemory", 0)


@slow
async def test_a_durable_write_waits_for_the_replica_of_its_shard(shards, keys, caplog):
    replica = shards.processes[shards.shard_of(keys[0])[1]]
    async with connect(shards.url, "run") as database:
        replica.send_signal(signal.SIGSTOP)
        try:
            await database.run(writes(keys))
            call = asyncio.create_task(database.run(writes(keys), durable=True))
            while "no replica has confirmed" not in caplog.text:
                assert not (await asyncio.wait([call], timeout=0.05))[0]
        finally:
            replica.send_signal(signal.SIGCONT)
        await call


@slow
async def test_calls_and_records_follow_a_failover(shards, keys):
    async with connect(shards.url, "run") as database:
        await database.run(writes(["{run}:kept", *keys]), durable=True)
        old, new = shards.shard_of("{run}")
        assert (await database.records.info())["tcp_port"] == old

        shards.kill(old)

        assert not await database.is_full(0.9)
        await database.run(writes(keys, "later"), durable=True)
        assert await holds(database, keys)
        assert await holds(database, keys, "later")
        assert await database.records.hget("{run}:kept", "piece") == b"{run}:kept"
        assert (await database.records.info())["tcp_port"] == new


@slow
async def test_a_primary_that_has_not_heard_of_its_successor_swallows_no_durable_write(own, keys):
    old, new = own.shard_of(keys[0])
    async with connect(own.url, "run") as database:
        own.ask(old, "CLUSTER", "FORGET", own.id_of(new))  # So it ignores the news.
        own.ask(new, "CLUSTER", "FAILOVER", "TAKEOVER")
        until(lambda: own.ask(old, "ROLE")[2] == [])

        await database.run(writes(keys[:1]), durable=True)

    assert own.ask(new, "HKEYS", keys[0]) == [b"piece"]


async def test_nor_does_one_that_the_sentinels_have_replaced(start_redis, tmp_path, keys):
    old, new = (start_redis().rpartition(":")[2] for _ in range(2))
    (tmp_path / "sentinel.conf").write_text(f"sentinel monitor m 127.0.0.1 {old} 1\n")
    sentinel = start_redis(first=[tmp_path / "sentinel.conf", "--sentinel"])
    async with connect(sentinel.replace("://", "+sentinel://") + "/m", "run") as database:
        with redis.Redis.from_url(sentinel) as server:
            server.execute_command("SENTINEL", "REMOVE", "m")
            server.execute_command("SENTINEL", "MONITOR", "m", "127.0.0.1", new, 1)

        await database.run(writes(keys), durable=True)

    with redis.Redis("127.0.0.1", int(new)) as server:
        assert server.exists(*keys) == len(keys)


@slow
async def test_calls_and_records_follow_a_slot_that_moves(shards):
    moved, stays, new = keys = [f"{{moving}}:{n}" for n in range(3)]
    async with connect(shards.url, "moving") as database:
        await database.run(writes([moved, stays]))
        assert await database.records.exists(moved)
        source, target = shards.begin_move(moved)
        shards.move_keys(source, target, moved)

        await database.run(writes([new]), durable=True)
        assert await holds(database, keys)

        shards.finish_move(moved, source, target)
        assert await holds(database, keys)
        with pytest.raises(RedisError):
            await database.records.exists(moved)
        await database.reconnect()
        assert await database.records.exists(*keys) == 3


@slow
async def test_a_cluster_that_cannot_keep_a_run_is_refused(shards, redis_url):
    async def refusal(url):
        with pytest.raises(SetupError) as caught:
            async with connect(url, "run"):
                pass
        assert PASSWORD not in str(caught.value)
        return str(caught.value)

    assert "as redis+cluster://" in await refusal(shards.node_url(shards.ports[0]))
    assert "like redis+cluster://" in await refusal(f"{shards.url}/3")
    assert "password" in await refusal(shards.url.replace(PASSWORD, "wrong"))
    assert "cluster support disabled" in await refusal(redis_url.replace("://", "+cluster://"))
    for port in shards.primaries():
        shards.ask(port, "CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
        assert f"{port} has maxmemory-policy" in await refusal(shards.url)
        shards.ask(port, "CONFIG", "SET", "maxmemory-policy", "noeviction")


@slow
async def test_a_commit_is_all_or_nothing_while_the_runs_slot_moves(shards):
    run = secrets.token_hex(4)
    config = Config(run=run, model="m", tasks=[{"name": "a"}], production={"lease_s": 600})
    receipts, sequence = (f"rolloutd:{{{run}}}:{name}" for name in ("receipts", "sequence"))
    async with connect(shards.url, run) as database:
        store = Store(database, config)
        assert await store.lease.acquire()
        ledger = await store.load()
        lifecycle.add(ledger, "a", Prompt(b"prompt", [1]), now=0)
        ledger.put_receipt("first", Receipt(1, ()))
        await store.commit(ledger)
        ends = shards.begin_move(receipts)
        shards.move_keys(*ends, receipts)
        ledger.put_receipt("second", Receipt(2, ()))

        with pytest.raises(StoreError):
            await store.commit(ledger)

        shards.finish_move(receipts, *ends)
        assert await database.run([("GET", sequence), ("HKEYS", receipts)]) == [b"1", [b"first"]]
