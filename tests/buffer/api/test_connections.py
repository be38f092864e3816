"""gRPC and HTTP connections under load, silence, forks and cuts."""

import asyncio
import contextlib
import subprocess
import sys
import textwrap

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import rolloutd
from rolloutd.client import streams
from rolloutd.client.connection import Connection
from rolloutd.errors import SetupError
from rolloutd.system.channels import Target
from rolloutd.v1.buffer_pb2 import ProduceBatchRequest
from rolloutd.v1.buffer_pb2_grpc import BufferServiceStub
from tests.support.cluster import free_port, outside_group, rollouts_of, rows_of, task
from tests.support.loop import until


def test_aborts_and_probes_get_through_256_open_requests(cluster):
    buffer = cluster.start(task(group_size=8))
    engine = cluster.simulator.state.engine
    cluster.simulator.faults(hold_all_at=2)
    call = cluster.batch_later(1, size=32)
    cluster.simulator.until_held(256)

    buffer.pause_produce(timeout=5)
    assert buffer.status().counts["aborted"] == 32
    buffer.continue_produce()
    cluster.simulator.until_held(256)
    version, engine.version = engine.version, "changed"  # Only a probe can notice this.
    until(lambda: engine.version == version)

    cluster.simulator.faults()
    cluster.check_tokens(call.result())


def test_an_engine_that_closes_idle_sockets_loses_and_doubles_nothing(cluster):
    buffer = cluster.start(max_staleness=None, simulator={"keep_alive_s": 0.2})
    batches = []
    for step, idle_s in enumerate([0.19, 0.195, 0.2, 0.2, 0.205, 0.21, 0.3], start=1):
        batches.append(cluster.batch(step, size=8))
        cluster.loop.run(asyncio.sleep(idle_s))  # The idle time is the input of this test.
        assert buffer.status().workers[0].state == "ready"

    assert [row for batch in batches for row in rows_of(batch)] == list(range(56))
    delivered = sum(len(r.response_ids) for batch in batches for r in rollouts_of(batch))
    assert cluster.simulator.state.engine.generated_tokens == delivered


def test_a_call_that_is_quiet_for_many_pings_completes_on_the_same_connection(cluster, proxy):
    cluster.start()
    cluster.simulator.faults(reply_delay_s=4)
    eager_pings = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]

    with grpc.insecure_channel(proxy.address, eager_pings) as channel:
        request = ProduceBatchRequest(batch_size=2, train_step=1)
        messages = list(BufferServiceStub(channel).ProduceBatch(request))

    assert [m.WhichOneof("content") for m in messages[-3:]] == ["progress", "groups", "summary"]
    assert proxy.connections == 1


@pytest.mark.slow
def test_judge_processes_are_replaced_while_calls_are_open(cluster, tmp_path):
    judge = {"name": "plugins:misbehaves_on_row", "options": {"0": "hang", "1": "exit"}}
    cluster.start(task(group_size=1, judge=judge), inference={"judge_timeout_s": 0.5})

    calls = [cluster.batch_later(1, size=6) for _ in range(2)]

    assert [rows_of(call.result()) for call in calls] == [[2, 3, 4, 5, 6, 7]] * 2
    errors = [group["error"] for _, group in sorted(cluster.stored().items())[:2]]
    assert "did not finish within 0.5 s" in errors[0]
    assert "ended its process with status 7" in errors[1]
    assert len(set((tmp_path / "pids").read_text().split())) >= 6


def test_a_forked_data_loader_makes_its_own_client(cluster):
    cluster.start(max_staleness=None)
    trainer = """
        import multiprocessing, sys, rolloutd

        def loader(step):
            with rolloutd.Client(sys.argv[1]) as own:
                print(len(own.produce_batch(batch_size=3, train_step=step).groups), flush=True)

        with rolloutd.Client(sys.argv[1]) as buffer:
            for step in 1, 3:
                print(len(buffer.produce_batch(batch_size=2, train_step=step).groups), flush=True)
                child = multiprocessing.get_context("fork").Process(target=loader, args=[step + 1])
                child.start()
                child.join()
            print(buffer.status().train_step)
    """
    command = [sys.executable, "-c", textwrap.dedent(trainer), cluster.address]

    assert subprocess.check_output(command, text=True, timeout=30).split() == list("23234")


@pytest.mark.slow
def test_a_stock_client_finds_the_service_and_gets_large_groups(cluster):
    big = task(group_size=30, sampling={"max_tokens": 16_000})
    cluster.start(big, simulator={"median_tokens": 50_000, "speedup": 10_000})

    with grpc.insecure_channel(cluster.address) as channel:
        assert (
            "rolloutd.v1.BufferService" in ProtoReflectionDescriptorDatabase(channel).get_services()
        )
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING
        request = ProduceBatchRequest(batch_size=2, train_step=1)
        messages = list(BufferServiceStub(channel).ProduceBatch(request))

    assert sum(message.group_fragment.last for message in messages) == 2
    with pytest.warns(UserWarning, match="replay"):
        cluster.check_tokens(cluster.batch(1))


def test_work_survives_a_cut_stream_and_a_restart_of_the_buffer(cluster, proxy):
    cluster.start(workers=0)
    cluster.start_inference(simulator := cluster.add_simulator(), address=proxy.address)
    simulator.faults(hold_all_at=3)
    call = cluster.batch_later(1)
    simulator.until_held(4)

    proxy.refusing = True
    cluster.loop.call(proxy.cut)
    simulator.release(0)
    cluster.restart_buffer()
    proxy.refusing = False
    simulator.release(1)

    cluster.check_tokens(call.result())
    assert len(simulator.requests) == 4


def test_a_service_that_comes_back_after_its_tasks_lease_ran_out_changes_nothing(cluster, proxy):
    cluster.start(task(production={"lease_s": 1}), workers=0, lease_s=600)
    cluster.start_inference(cut_off := cluster.add_simulator(), address=proxy.address)
    cut_off.faults(hold_all_at=3)
    call = cluster.batch_later(1)
    cut_off.until_held(4)
    proxy.refusing = True
    cluster.loop.call(proxy.cut)
    cut_off.faults()
    cluster.start_inference(other := cluster.add_simulator())
    other.faults(hold_all_at=3)
    other.until_held(4)

    proxy.refusing = False
    cluster.until_ready(2)

    assert cluster.client.status().counts["running"] == 2
    other.faults()
    batch = call.result()
    assert (batch.stats.produced_samples, [group.attempts for group in batch.groups]) == (4, [0, 0])


def test_a_first_call_that_has_heard_from_the_buffer_outlasts_its_restart(cluster):
    cluster.start({"name": "outside"}, workers=0).status()
    cluster.client.put_groups([outside_group()])
    target, restarts = Target([cluster.address], None, False), []

    def read(messages):
        next(messages)  # The progress.
        if not restarts:
            restarts.append(cluster.restart_buffer())
        else:
            cluster.client.put_groups([outside_group()])
        return streams.receive(messages)

    with contextlib.closing(Connection(target, connect_timeout=0, reconnect_timeout=20)) as link:
        request = ProduceBatchRequest(batch_size=2, train_step=1)
        assert len(link.stream("ProduceBatch", request, read, None).groups.read()) == 2


def test_a_second_buffer_stands_by_and_takes_over(cluster):
    cluster.start(workers=0, lease_s=1)
    cluster.client.pause_produce()
    standby = cluster.start_buffer(buffer={"grpc_port": free_port()})

    with rolloutd.Client(standby.grpc_address, connect_timeout=0.5) as client:
        with pytest.raises(rolloutd.Unavailable, match="another buffer holds the run"):
            client.status()
        cluster.buffers.pop(0).stop()
        assert client.status().paused


def test_a_service_with_another_runs_config_is_refused(cluster):
    cluster.start(workers=0)
    cluster.settings["run"] = "another"
    service = cluster.start_inference(cluster.add_simulator())
    until(service.task.done)

    with pytest.raises(SetupError, match="not 'another'"):
        cluster.services.pop().stop()
