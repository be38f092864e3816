"""Weights with no disk, over a real process group. Each member needs a process of its own."""

import subprocess
import sys
import textwrap

import pytest
import torch

import rolloutd
from rolloutd.simulator.distributed import checksum_of
from rolloutd.v1 import buffer_pb2 as pb
from tests.inference.engines.test_launching import SIMULATE, servers
from tests.support import models
from tests.support.cluster import free_port, task
from tests.support.loop import until


@pytest.mark.slow
def test_tensors_reach_every_worker_in_buckets_and_one_that_restarts_waits_for_the_next(
    cluster, monkeypatch
):
    monkeypatch.setattr("rolloutd.client.weights.broadcast.BUCKET_BYTES", 100)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    buffer = cluster.start(workers=0)
    flags = ["--median-tokens", 10, "--speedup", 30]
    cluster.start_inference(sglang_command=SIMULATE, sglang_args=flags)
    cluster.until_ready(2, timeout=60)

    def step(number):
        cluster.check_tokens(cluster.batch(number, size=16))
        names = [
            f"model.layers.{n}.mlp.{part}_proj.weight" for n in "01" for part in ("up", "gate")
        ]
        tensors = {name: torch.randn(64, 128).T.bfloat16() for name in names}
        cluster.weights[number] = (
            f"tensors {checksum_of({k: t.contiguous() for k, t in tensors.items()})}"
        )
        return buffer.update_weights(model_step=number, tensors=tensors)

    assert len(step(1).confirmed_workers) == 2
    group = buffer._updates._broadcaster._group
    with pytest.raises(rolloutd.Conflict, match="ahead of the last batch"):
        buffer.update_weights(model_step=9, tensors={"a": torch.ones(1)})
    step(2)
    assert buffer._updates._broadcaster._group is group, "the group is made once"

    servers()[0].kill()
    waiting = "waits for the next update"
    until(lambda: any(waiting in w.error for w in buffer.status().workers if w.error), 60)
    assert len(step(3).confirmed_workers) == 2
    cluster.check_tokens(cluster.batch(4, size=16))


@pytest.mark.slow
def test_the_transformers_engine_takes_them_too(cluster, model_dir, tmp_path):
    cluster.start(task(sampling={"max_tokens": 5}), workers=0)
    cluster.start_inference(engine="transformers")
    cluster.batch(1)
    changed = models.write_changed_weights(model_dir, tmp_path / "changed", seed=1)
    trainer = """
        import sys, rolloutd, safetensors.torch

        with rolloutd.Client(sys.argv[1]) as buffer:
            buffer.update_weights(model_step=1, tensors=safetensors.torch.load_file(sys.argv[2]))
    """

    words = [textwrap.dedent(trainer), cluster.address, changed / "model.safetensors"]
    subprocess.run([sys.executable, "-c", *words], check=True, timeout=60)

    assert models.worst_logprob_error(cluster.batch(2).groups, {1: models.load(changed)}) < 1e-3


def test_a_call_needs_either_a_path_or_whole_tensors(cluster):
    buffer = cluster.start()

    both = [{"path": "x", "tensors": {}}, {"model": torch.nn.Linear(1, 1), "tensors": {}}]
    for arguments in {}, *both, {"tensors": {"a": [1.0]}}, {"model": "x"}:
        with pytest.raises(rolloutd.InvalidRequest):
            buffer.update_weights(model_step=0, **arguments)


def test_an_address_that_the_workers_cannot_reach_is_refused_before_they_are_disturbed(cluster):
    cluster.start()
    cluster.batch(1)
    (worker,) = cluster.client.status().workers
    broadcast = pb.Broadcast(
        group_name="g",
        host="127.0.0.1",
        port=free_port(),
        first_ranks={worker.instance: 1},
        buckets=[{"tensors": [{"name": "model.norm.weight", "dtype": "float32", "shape": [64]}]}],
    )
    request = pb.BroadcastWeightsRequest(model_step=1, broadcast=broadcast)

    with pytest.raises(rolloutd.WeightsRejected, match=r"host=.*Connection refused"):
        cluster.client._connection.stream("BroadcastWeights", request, list, 20)

    assert (worker.host, cluster.client.status().workers) == ("127.0.0.1", [worker])
    assert "/init_weights_update_group" not in cluster.simulator.paths


def test_a_broadcast_that_breaks_over_broadcast_weights_says_that_nothing_serves(cluster):
    buffer = cluster.start()
    tensors = {"model.norm.weight": torch.ones(64)}
    cluster.batch(1)
    buffer.update_weights(model_step=1, tensors=tensors)
    cluster.batch(2)
    cluster.simulator.faults(fail_updates=1)

    with pytest.raises(
        rolloutd.WeightsRejected, match="no folder, so 1 of 1 workers serve nothing"
    ):
        buffer.update_weights(model_step=2, tensors=tensors)

    until(lambda: "waits for the next update" in str(buffer.status().workers[0].error))
    assert [worker.state for worker in buffer.status().workers] == ["failed"]
