"""The Redis servers that users bring, and how those fail."""

import os

import pytest
import redis

import rolloutd
from rolloutd.buffer.store.embedded import server_program
from rolloutd.errors import SetupError
from tests.support.cluster import free_port, rows_of, task
from tests.support.loop import until


def port_of(url):
    return url.rpartition(":")[2]


def test_an_evicting_policy_is_refused_with_the_reason(cluster, start_redis):
    cluster.configure()

    with pytest.raises(SetupError, match=r"maxmemory-policy allkeys-lru.*Set it to noeviction"):
        cluster.start_buffer(redis_url=start_redis("--maxmemory-policy", "allkeys-lru"))


@pytest.mark.parametrize(
    ("versions", "chosen"),
    [
        ({"redis-server": "Redis server v=7.0.15", "valkey-server": "Valkey server v=9.0.3"}, 0),
        ({"redis-server": "Redis server v=6.2.6", "valkey-server": "Server v=7.2.5"}, 1),
        ({"redis-server": "Redis server v=6.2.6"}, None),
        ({"redis-server": "error while loading shared libraries"}, None),
    ],
)
async def test_a_server_on_path_that_is_too_old_is_passed_over(
    tmp_path, monkeypatch, caplog, versions, chosen
):
    programs = [tmp_path / name for name in versions]
    for program in programs:
        program.write_text(f"#!/bin/sh\necho {versions[program.name]} sha=00000000:0 bits=64\n")
        program.chmod(0o755)
    (cached := tmp_path / "rolloutd" / "valkey").mkdir(parents=True)
    (cached / "fetched").touch()
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", os.fspath(tmp_path))

    found = await server_program()

    assert found == str(cached / "bin" / "valkey-server" if chosen is None else programs[chosen])
    assert (f"passing over {programs[0]}" in caplog.text) == (chosen != 0)


def test_a_full_redis_holds_production_back_and_batches_can_still_be_taken(cluster, start_redis):
    cluster.redis_url = start_redis()
    buffer = cluster.start(
        strategy="continuous", max_staleness=None, over_sample_threshold=0, lease_s=1
    )
    cluster.simulator.faults(hold_all_at=3)
    call = cluster.batch_later(1)
    cluster.simulator.until_held(16)
    cluster.simulator.release(0, 1, 2, 3)
    first = rows_of(call.result())
    cluster.until_counts(completed=2, running=6)
    cluster.simulator.until_held(12)

    with redis.Redis.from_url(cluster.redis_url) as server:
        server.config_set("maxmemory", 1)
        cluster.until_counts(running=0, aborted=6)
        stored, requests = cluster.stored(), len(cluster.simulator.requests)
        aborted = [group for group in stored.values() if group["status"] == "aborted"]
        assert {r["tokens"] for group in aborted for r in group["rollouts"]} == {3}

        assert buffer.query({"status": "aborted"}).total == 6
        assert sorted(first + rows_of(cluster.batch(2))) == [0, 1, 2, 3]
        with pytest.raises(rolloutd.Timeout, match="room in Redis"):
            cluster.batch(3, timeout=0.5)
        assert len(cluster.simulator.requests) == requests
        cluster.simulator.faults()
        server.config_set("maxmemory", 0)

    cluster.check_tokens(cluster.batch(3))
    assert buffer.status().counts["failed"] == 0


def test_a_redis_that_comes_back_without_its_last_commits_is_believed(
    cluster, start_redis, tmp_path
):
    cluster.redis_url = start_redis("--dir", str(tmp_path))
    buffer = cluster.start(max_staleness=None, lease_s=2)
    cluster.batch(1)
    with redis.Redis.from_url(cluster.redis_url) as server:
        server.save()
    cluster.batch(2)

    start_redis.servers[cluster.redis_url].kill()
    start_redis.servers[cluster.redis_url].wait()
    start_redis("--dir", str(tmp_path), port=int(port_of(cluster.redis_url)))

    until(lambda: buffer.status().train_step == 1)
    assert rows_of(cluster.batch(2)) == [2, 3]


def test_a_password_and_tls(cluster, start_redis, certificates, caplog):
    port = free_port()
    plain = start_redis(
        *("--tls-port", str(port), "--tls-auth-clients", "no", "--requirepass", "p@ss"),
        *("--tls-cert-file", certificates["cert"], "--tls-key-file", certificates["key"]),
    )
    cluster.redis_url = plain.replace("//", "//:p%40ss@")
    cluster.configure()
    url = f"rediss://:p%40ss@127.0.0.1:{port}?ssl_ca_certs={certificates['ca']}"

    with pytest.raises(SetupError, match=f"at 127.0.0.1:{port}: .*invalid") as refusal:
        cluster.start_buffer(redis_url=url.replace("p%40ss", "hunter2"))
    cluster.start_buffer(redis_url=url)
    cluster.start_inference(cluster.add_simulator())

    assert rows_of(cluster.batch(1)) == [0, 1]
    assert "hunter2" not in str(refusal.value)
    assert "p%40ss" not in caplog.text


def test_a_run_follows_sentinel_to_a_new_primary(cluster, start_redis, tmp_path):
    login = ("--requirepass", "pw", "--masterauth", "pw", "--repl-diskless-sync-delay", "0")
    primary = start_redis(*login)
    replica = start_redis(*login, "--replicaof", "127.0.0.1", port_of(primary))
    with redis.Redis.from_url(primary, password="pw") as server:
        until(lambda: server.info("replication").get("slave0", {}).get("state") == "online")
    (tmp_path / "sentinel.conf").write_text(
        f"sentinel monitor main 127.0.0.1 {port_of(primary)} 1\n"
        "sentinel auth-pass main pw\nsentinel down-after-milliseconds main 300\nrequirepass other\n"
    )
    sentinel = start_redis(first=[tmp_path / "sentinel.conf", "--sentinel"])
    with redis.Redis.from_url(sentinel, password="other") as server:
        until(
            lambda: [r for r in server.sentinel_slaves("main") if r["master-link-status"] == "ok"]
        )
    hosts = f"127.0.0.1:{free_port()},127.0.0.1:{port_of(sentinel)}"
    cluster.redis_url = replica.replace("//", "//:pw@")
    cluster.configure(task(), lease_s=2)
    cluster.start_buffer(redis_url=f"redis+sentinel://:pw@{hosts}/main?sentinel_password=other")
    cluster.start_inference(cluster.add_simulator())
    cluster.step(1)

    start_redis.servers[primary].kill()

    assert rows_of(cluster.step(2)) == [2, 3]
    assert cluster.batch(1).replayed
