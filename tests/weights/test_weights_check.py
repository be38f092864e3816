"""An update is in force on a worker, or the worker says why not and gets no work."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import rolloutd
from rolloutd.buffer.loop.agreement import Agreement
from rolloutd.errors import SetupError
from rolloutd.inference.engines.base import Refused
from rolloutd.inference.engines.sglang.attach import AttachedSGLang
from rolloutd.inference.workers.tensor_names import TensorNames
from rolloutd.v1.buffer_pb2 import WorkerStatus
from rolloutd.v1.worker_pb2 import WeightsCheck, WorkerClaim
from tests.support.cluster import Cluster
from tests.support.loop import until

SIMULATE = [sys.executable, "-m", "rolloutd", "simulate"]


@pytest.mark.parametrize("workers", [2, 3])
def test_a_worker_that_loaded_garbage_gets_no_work_until_the_next_update(cluster, workers):
    buffer = cluster.start(workers=workers)
    cluster.batch(1)
    cluster.simulator.faults(spoil_updates=1)

    with pytest.warns(UserWarning, match="its logprobs differ from those of worker"):
        result = cluster.update(1)

    (spoiled,) = result.failed_workers
    assert spoiled.endswith(str(cluster.simulator.port))
    assert len(result.check_logprobs) == len(result.check_ids) - 1 == 63
    cluster.restart_buffer()
    until(lambda: [w.state for w in buffer.status().workers].count("ready") == workers - 1)
    cluster.check_tokens(cluster.batch(2, size=16))
    assert len(cluster.update(2).confirmed_workers) == workers


def test_a_worker_that_loads_garbage_first_samples_nothing_while_the_others_load(cluster):
    buffer = cluster.start(workers=2, strategy="continuous", max_buffered_batches=1)
    spoiled, slow = cluster.simulators
    cluster.batch(1)
    spoiled.faults(spoil_updates=1)
    slow.faults(hang_updates=True)

    with pytest.warns(UserWarning, match="its logprobs differ"):  # noqa: PT031
        update = cluster.threads.submit(cluster.update, 1)
        until(lambda: any(w.weights_version.startswith("1.") for w in buffer.status().workers))
        with pytest.raises(TimeoutError):
            update.result(timeout=0.5)
        assert buffer.status().model_step == 0
        slow.faults()
        update.result()

    for step in 2, 3:
        cluster.check_tokens(cluster.batch(step))
        cluster.update(step)


def test_a_late_worker_is_held_to_the_others_and_stays_wrong_when_they_leave(cluster):
    buffer = cluster.start()
    cluster.step(1)
    late = cluster.add_simulator()
    late.faults(spoil_updates=1)

    cluster.start_inference(late)
    until(lambda: any("differ" in (worker.error or "") for worker in buffer.status().workers))
    cluster.services.pop(0).stop()
    until(lambda: len(buffer.status().workers) == 1)

    with pytest.raises(rolloutd.Timeout, match="its logprobs differ"):
        cluster.batch(2, timeout=1)
    assert late.requests == []


def test_weights_loaded_without_a_kv_cache_are_scored_once_it_is_back(cluster):
    buffer = cluster.start(workers=2, simulator={"enable_memory_saver": True})
    cluster.batch(1)
    buffer.release_memory()
    buffer.restore_memory(["weights"])
    cluster.simulator.faults(spoil_updates=1)

    assert cluster.update(1).check_logprobs == []
    buffer.restore_memory()

    cluster.check_tokens(cluster.batch(2, size=16))
    # Earlier, the sound worker may still be checking itself against the spoiled one.
    assert sorted(worker.state for worker in buffer.status().workers) == ["failed", "ready"]


def test_both_checks_can_be_turned_off(cluster):
    cluster.start(workers=2, inference={"weights_check": {"names": False, "tolerance": None}})
    cluster.batch(1)
    cluster.simulator.faults(spoil_updates=1)
    save_file({"the.engines.own.name": torch.ones(1)}, cluster.checkpoint(1) / "model.safetensors")

    result = cluster.update(1)

    assert (len(result.confirmed_workers), result.check_ids, result.check_gap) == (2, [], None)


@pytest.mark.slow
def test_a_launched_server_keeps_the_model_that_it_started_with(cluster):
    cluster.start(workers=0)
    cluster.start_inference(engine="sglang", sglang_command=SIMULATE, sglang_args=["--load-s", 999])

    cluster.until_ready(1, timeout=90)


@pytest.mark.parametrize("engine", ["attached", "transformers"])
def test_a_folder_that_the_worker_lacks_is_said_to_need_sharing(cluster, engine):
    buffer = cluster.start(workers=int(engine == "attached"))
    if engine == "transformers":
        cluster.start_inference(engine=engine)
    cluster.until_ready(1, timeout=90)

    with pytest.raises(rolloutd.WeightsRejected, match=r"must be shared .* old weights keep"):
        buffer.start(path="/only/on/the/trainers/host")


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become another user")
def test_a_folder_of_another_user_names_the_remedy(model_dir):
    check = f"""if True:
        import os, sys
        from rolloutd.inference.workers.tensor_names import TensorNames
        names = TensorNames("{model_dir}", enabled=True)
        os.setuid(4321)
        names.check_folder(sys.argv[1], must_see=True)
    """
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        file = Path(shutil.copy(model_dir / "model.safetensors", folder))
        file.chmod(0o600)
        os.chown(file, 1234, 1235)

        done = subprocess.run([sys.executable, "-c", check, folder], capture_output=True, text=True)

    assert f"runs as user 4321, who may not read {file}" in done.stderr
    assert "RUN_AS=1234:1235" in done.stderr


def checkpoint(folder, tensors, **config):
    folder.mkdir()
    made = {name: torch.ones(2) if t is None else t for name, t in tensors.items()}
    save_file(made, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"num_hidden_layers": 1} | config))
    return str(folder)


@pytest.mark.parametrize(
    ("reference", "given"),
    [
        (["model.embed", "lm_head.weight"], ["model.embed"]),
        (["model.embed"], ["model.embed", "lm_head.weight"]),
        (["wte.weight", "h.0.attn.bias"], ["transformer.wte.weight"]),
        (["model.layers.0.w", "model.layers.1.eh_proj", "mtp.fc"], ["model.layers.0.w"]),
        (["model.embed", "model.visual.w", "model.rotary.inv_freq"], ["model.embed"]),
    ],
)
def test_what_trainers_rightly_add_or_leave_out_counts_as_whole(tmp_path, reference, given):
    names = TensorNames(checkpoint(tmp_path / "model", dict.fromkeys(reference)), enabled=True)

    folder = checkpoint(tmp_path / "new", dict.fromkeys(given))

    contents = names.check_folder(folder, must_see=True)

    assert (list(contents.tensors), names.lacking(contents.tensors)) == (sorted(given), [])


def test_an_untied_head_is_needed_and_floats_do_not_go_into_a_quantized_model(tmp_path):
    tensors = {"model.w": torch.ones(2).to(torch.float8_e4m3fn), "lm_head.weight": None}
    model = checkpoint(tmp_path / "model", tensors, tie_word_embeddings=False)
    names = TensorNames(model, enabled=True)
    headless = checkpoint(tmp_path / "headless", {"model.w": tensors["model.w"]})
    floats = checkpoint(tmp_path / "floats", dict.fromkeys(tensors))

    assert names.lacking(names.check_folder(headless, must_see=True).tensors) == ["lm_head.weight"]
    with pytest.raises(Refused, match="quantized"):
        names.check_folder(floats, must_see=True)


@pytest.mark.parametrize("damage", ["cut short", "a shard is missing", "the index lists more"])
def test_a_folder_that_is_half_written_is_refused_before_the_engine_reads_it(cluster, damage):
    cluster.start(max_staleness=None)
    cluster.batch(1)
    (folder := cluster.folder / "half").mkdir()
    shard = folder / "model-00001-of-00002.safetensors"
    save_file(load_file(cluster.model_dir / "model.safetensors"), shard)
    if damage == "cut short":
        (folder / "model.safetensors").write_bytes(shard.read_bytes()[:-1])
    elif damage == "the index lists more":
        index = {"weight_map": {"a": shard.name, "b": "model-00002-of-00002.safetensors"}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    with pytest.raises(rolloutd.WeightsRejected, match="damaged or still being written"):
        cluster.client.update_weights(model_step=1, path=folder)

    cluster.check_tokens(cluster.batch(2))


@pytest.fixture
def second(cluster, monkeypatch):
    monkeypatch.setattr("rolloutd.inference.engines.remote.Attached.reservation_lapse_s", 2.0)
    (folder := cluster.folder / "second").mkdir()
    second = Cluster(cluster.loop, folder, cluster.redis_url, cluster.model_dir, cluster.model)
    second.start(workers=0)
    yield second
    second.close()


def test_a_second_run_is_refused_an_engine_until_the_first_has_left_it(cluster, second):
    cluster.start()
    cluster.step(1)
    loads = cluster.simulator.paths.count("/update_weights_from_disk")

    service = second.start_inference(cluster.simulator)
    until(service.task.done)

    with pytest.raises(SetupError, match=f"the run '{cluster.run}' is using it"):
        second.services.pop().stop()
    assert cluster.simulator.paths.count("/update_weights_from_disk") == loads
    cluster.step(2)
    cluster.services.pop().stop()
    second.start_inference(cluster.simulator)
    second.step(1)


def test_each_foreign_reservation_is_waited_out_anew(cluster, monkeypatch):
    refused_at, granted = [], [True]

    async def reserve(self, *, by_force):
        is_due = not refused_at or time.monotonic() > refused_at[0] + 0.5
        if is_refused := is_due and len(refused_at) < 2 and granted[-1]:
            refused_at.append(time.monotonic())
        granted.append(not is_refused)
        return not is_refused

    monkeypatch.setattr(AttachedSGLang, "reserve", reserve)
    monkeypatch.setattr(AttachedSGLang, "reservation_lapse_s", 0.1)
    cluster.start(workers=0)
    service = cluster.start_inference(cluster.add_simulator())

    until(lambda: (len(refused_at) == 2 and granted[-1]) or service.task.done())

    assert not service.task.done()
    cluster.step(1)


@pytest.mark.slow
def test_the_engine_of_a_run_that_crashed_is_free_after_a_moment(cluster, second):
    cluster.start(workers=0)
    simulator = cluster.add_simulator()
    config = cluster.write_config(inference={"urls": [simulator.url]})
    lapse = "import rolloutd.inference.engines.remote as r; r.Attached.reservation_lapse_s = 2.0"
    program = f"{lapse}; from rolloutd.cli import main; main()"
    with subprocess.Popen([sys.executable, "-c", program, "inference", config]) as crashing:
        try:
            cluster.until_ready(1, timeout=90)
        finally:
            crashing.kill()
    assert len(simulator.state.sessions) >= 1

    second.start_inference(simulator)

    second.step(1)


def test_a_worker_that_disagreed_only_with_an_outvoted_one_is_not_taken_for_failed():
    def claim(name, logprob, **verdict):
        status = WorkerStatus(name=name, state="ready", weights_version="1")
        return WorkerClaim(status=status, check_logprobs=[logprob] * 2, **verdict)

    agreement = Agreement(WeightsCheck(ids=[1, 2, 3], tolerance=0.5))
    spoiled, sound = claim("spoiled", -9), claim("sound", -1, disagrees=True)
    agreement.review([spoiled], "1")

    spoiled, sound = agreement.review(claims := [spoiled, sound], "1")

    assert claims == [claim("spoiled", -9), claim("sound", -1, disagrees=True)]
    assert (spoiled.disagrees, spoiled.status.state) == (True, "failed")
    assert (sound.disagrees, sound.status.state) == (False, "loading")
