"""Redis with replicas: those that are not ready, and failovers."""

import asyncio
import signal

import pytest
import redis

import rolloutd
from rolloutd.buffer.store.connection import connect
from tests.support.audit import audit
from tests.support.cluster import rows_of
from tests.support.loop import Proxy, until


def port_of(url):
    return int(url.rpartition(":")[2])


def ask(url, *command):
    with redis.Redis.from_url(url) as server:
        return server.execute_command(*command)


def replica_of(primary):
    """As the primary sees it."""
    return ask(primary, "INFO", "replication").get("slave0", {})


def terms(caplog):
    return caplog.text.count("scheduling the run")


@pytest.fixture(autouse=True)
def _log_terms(caplog):
    caplog.set_level("INFO", "rolloutd")


@pytest.fixture
def pair(start_redis):
    primary = start_redis("--repl-diskless-sync-delay", "0")
    replica = start_redis("--replicaof", "127.0.0.1", str(port_of(primary)))
    ask(primary, "SET", "something", "to confirm")
    until(lambda: ask(primary, "INCR", "more") and replica_of(primary).get("offset"))
    return primary, replica


def test_a_run_follows_a_failover_behind_one_endpoint(cluster, pair):
    """As with a managed Redis: the name moves, and open connections stay on the demoted node."""
    (old, new), endpoint = pair, Proxy(port_of(pair[0]))
    port, serving = cluster.loop.enter(endpoint.serve())
    cluster.redis_url = new
    cluster.configure()
    cluster.start_buffer(redis_url=f"redis://127.0.0.1:{port}")
    cluster.start_inference(cluster.add_simulator())
    cluster.step(1)

    ask(new, "REPLICAOF", "NO", "ONE")
    ask(old, "REPLICAOF", "127.0.0.1", port_of(new))
    endpoint.port = port_of(new)

    assert rows_of(cluster.step(2)) == [2, 3]
    assert cluster.batch(1).replayed
    cluster.services.pop().stop()
    cluster.buffers.pop().stop()
    serving.stop()


async def test_calls_through_sentinel_queue_for_a_connection(start_redis, tmp_path):
    primary = start_redis()
    (tmp_path / "sentinel.conf").write_text(f"sentinel monitor m 127.0.0.1 {port_of(primary)} 1\n")
    sentinel = start_redis(first=[tmp_path / "sentinel.conf", "--sentinel"])

    async with connect(f"redis+sentinel://127.0.0.1:{port_of(sentinel)}/m", "r") as database:
        counts = await asyncio.gather(*(database.records.incr("calls") for _ in range(256)))

    assert sorted(counts) == list(range(1, 257))


def test_a_replica_that_waits_for_its_snapshot_holds_up_nothing(cluster, start_redis, caplog):
    cluster.redis_url = primary = start_redis("--repl-diskless-sync-delay", "600")
    start_redis("--replicaof", "127.0.0.1", str(port_of(primary)))
    until(lambda: replica_of(primary).get("state") == "wait_bgsave")
    cluster.start()

    assert not cluster.step(1).replayed

    assert terms(caplog) == 1
    assert "cmdstat_wait" not in ask(primary, "INFO", "commandstats")


@pytest.mark.slow
def test_nor_does_one_that_counts_as_online_while_it_loads(cluster, start_redis, caplog):
    cluster.redis_url = primary = start_redis("--repl-diskless-sync-delay", "0")
    ask(primary, "MSET", *range(2_000))
    replica = start_redis("--key-load-delay", "500000")  # Microseconds.
    ask(replica, "REPLICAOF", "127.0.0.1", port_of(primary))
    until(lambda: replica_of(primary).get("state") == "online")
    cluster.start()

    assert not cluster.step(1).replayed

    assert (terms(caplog), replica_of(primary)["offset"]) == (1, 0)


@pytest.mark.slow
def test_a_batch_waits_for_a_replica_that_has_fallen_behind_also_in_a_new_term(
    cluster, start_redis, pair, caplog
):
    cluster.redis_url, replica = pair
    cluster.start().start()
    start_redis.servers[replica].send_signal(signal.SIGSTOP)

    call = cluster.batch_later(1)
    until(lambda: "no replica has confirmed" in caplog.text)
    assert terms(caplog) == 1
    cluster.restart_buffer()
    with pytest.raises(rolloutd.Timeout):
        cluster.batch(1, timeout=1)
    assert not call.done()
    start_redis.servers[replica].send_signal(signal.SIGCONT)

    assert rows_of(call.result()) == [0, 1]
    assert [group["status"] for group in audit(replica, cluster.run).values()] == ["archived"] * 2
