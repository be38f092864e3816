"""Loads that take long, or never end."""

import threading
import time

import grpc
import pytest
import torch

import rolloutd
from rolloutd.inference.engines.sglang.wire import decode_reply
from rolloutd.v1 import buffer_pb2 as pb
from rolloutd.v1.buffer_pb2_grpc import BufferServiceStub
from tests.support.cluster import task
from tests.support.loop import Proxy, until


@pytest.fixture
def restarts(monkeypatch):
    """The names of the servers that would have been restarted, had they been launched."""
    names = []
    monkeypatch.setattr(
        "rolloutd.inference.engines.sglang.attach.AttachedSGLang.restart",
        lambda engine: names.append(engine.name),
    )
    return names


def loads_of(simulator):
    return simulator.paths.count("/update_weights_from_disk")


def test_a_hung_load_is_waited_for_once_and_named(cluster):
    buffer = cluster.start(workers=2, stall_timeout_s=3)
    hung = cluster.simulator
    cluster.batch(1)
    hung.faults(hang_updates=True)

    with pytest.warns(UserWarning, match=f"{hung.port} lacks weights 1"):  # noqa: PT031
        update = cluster.threads.submit(cluster.update, 1)
        until(lambda: f"{hung.port} to load weights" in buffer.status().waiting_for)
        update.result()

    until(lambda: any("updates no longer wait" in (w.error or "") for w in buffer.status().workers))
    cluster.check_tokens(cluster.batch(2))
    waits = []
    with pytest.warns(UserWarning, match="still loading .*weights-1"):  # noqa: PT031
        update = cluster.threads.submit(cluster.update, 2)
        until(lambda: waits.append(buffer.status().waiting_for) or update.done())
    assert not any("update is waiting for" in wait and str(hung.port) in wait for wait in waits)

    hung.faults()
    cluster.until_ready(2)
    cluster.step(3, size=16)


def test_a_load_past_its_time_limit_fails_and_the_server_is_restarted(cluster, restarts):
    cluster.start(inference={"load_timeout_s": 1})
    cluster.batch(1)
    cluster.simulator.faults(hang_updates=True)

    with pytest.raises(rolloutd.WeightsRejected, match=r"1 s \(inference.load_timeout_s\)"):
        cluster.update(1)

    assert restarts
    cluster.simulator.faults()
    cluster.update(1)
    cluster.step(2)


@pytest.mark.slow
def test_a_large_model_may_take_longer_than_a_stall_to_load(cluster):
    cluster.start(workers=0, stall_timeout_s=1)
    simulator = cluster.add_simulator(load_s=2.5, speedup=1)
    cluster.start_inference(simulator)
    until(lambda: cluster.client.status().workers)

    cluster.step(1)

    assert cluster.client.status().model_step == 1
    assert loads_of(simulator) == 2, "the old weights were not loaded again"


def test_one_failed_probe_after_a_long_load_restarts_nothing(cluster, restarts, monkeypatch):
    monkeypatch.setattr("rolloutd.inference.workers.reconciler._RESTART_AFTER_SILENT_S", 1)
    cluster.start(workers=0)
    simulator = cluster.add_simulator(load_s=1.5, speedup=1)
    proxy = Proxy(simulator.port)
    port, serving = cluster.loop.enter(proxy.serve())
    cluster.start_inference(urls=[f"http://127.0.0.1:{port}"])
    until(lambda: loads_of(simulator))

    proxy.drop_reply_to = b"/model_info"
    cluster.until_ready(1)

    assert (proxy.drop_reply_to, restarts) == (None, [])
    cluster.services.pop().stop()
    serving.stop()


def test_a_broadcast_whose_trainer_has_gone_is_given_up(cluster, restarts, monkeypatch, request):
    """Over NCCL the server would not notice, so here it never gets past joining the group."""
    the_end = threading.Event()
    request.addfinalizer(the_end.set)
    monkeypatch.setattr(
        "rolloutd.system.process_group.ProcessGroup.join", lambda *_: the_end.wait()
    )
    buffer = cluster.start(inference={"abort_timeout_s": 0.3})
    cluster.batch(1)
    bucket = pb.Bucket()
    bucket.tensors.add(name="model.norm.weight", dtype="float32", shape=[64])
    ranks = {buffer.status().workers[0].instance: 1}
    broadcast = pb.Broadcast(
        host="127.0.0.1", group_name="g", world_size=2, first_ranks=ranks, buckets=[bucket]
    )
    broadcast.port = cluster.port  # Any port that answers.

    with grpc.insecure_channel(cluster.address) as channel:
        asked = pb.BroadcastWeightsRequest(model_step=1, broadcast=broadcast)
        call = BufferServiceStub(channel).BroadcastWeights(asked, timeout=20)
        next(call)
        until(lambda: "/init_weights_update_group" in cluster.simulator.paths)

    until(lambda: restarts)
    cluster.until_ready(1)
    cluster.update(1)
    cluster.step(2)


@pytest.mark.parametrize("flag", ["pp_size", "dp_size"])
def test_a_broadcast_to_stages_or_replicas_is_refused_before_it_begins(cluster, flag):
    buffer = cluster.start(simulator={flag: 2})
    cluster.batch(1)

    with pytest.raises(rolloutd.WeightsRejected, match=rf"--{flag[:2]}-size.*Give path="):
        buffer.update_weights(model_step=1, tensors={"model.norm.weight": torch.ones(64)})

    assert "/init_weights_update_group" not in cluster.simulator.paths
    cluster.update(1)


def test_aborted_requests_are_waited_for_while_their_replies_keep_coming(cluster, monkeypatch):
    """Together, these replies take several times `abort_timeout_s` to read."""
    monkeypatch.setattr("rolloutd.inference.engines.remote._DECODED_ON_LOOP", 0)
    monkeypatch.setattr("rolloutd.inference.engines.sglang.wire.decode_reply", slowly(decode_reply))
    buffer = cluster.start(task(group_size=8), inference={"abort_timeout_s": 1})
    cluster.simulator.faults(hold_all_at=5)
    call = cluster.batch_later(1, size=8)
    cluster.simulator.until_held(64)

    buffer.pause_produce()

    stored = [rollout for group in cluster.stored().values() for rollout in group["rollouts"]]
    assert [rollout["tokens"] for rollout in stored] == [5] * 64
    assert [worker.state for worker in buffer.status().workers] == ["ready"]
    monkeypatch.undo()
    cluster.simulator.faults()
    buffer.continue_produce()
    cluster.check_tokens(call.result())


def slowly(function):
    def slow(*args, **kwargs):
        time.sleep(0.05)
        return function(*args, **kwargs)

    return slow
