"""A version is what its folder held at the update, and an update destroys no other weights."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import rolloutd
from rolloutd.client.weights import folders
from tests.support import adapters, models, updates, wrappers
from tests.support.cluster import task
from tests.support.loop import until

NORM, OTHER = "model.norm.weight", "model.layers.0.input_layernorm.weight"


@pytest.fixture
def real(cluster):
    cluster.start(task(sampling={"max_tokens": 5}), workers=0, max_staleness=None)
    cluster.start_inference(engine="transformers")
    cluster.batch(1)
    return cluster


def restart_worker(cluster):
    """Gives the new worker's status, once it has loaded or failed to."""
    cluster.services.pop().stop()
    until(lambda: not cluster.client.status().workers)
    cluster.start_inference(engine="transformers")

    def settled():
        return [w for w in cluster.client.status().workers if w.state in ("ready", "failed")]

    return until(settled)[0]


def contents_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_second_call_with_the_same_step_and_path_loads_the_new_weights(real):
    for seed in 1, 2:
        model = wrappers.changed(real.model_dir, seed).eval()
        result = real.client.update_weights(model_step=1, model=model, path=real.folder / "w")
        assert result.check_gap < 1e-3

    updates.assert_serves(real, 1, model)


def test_a_restarted_worker_does_not_serve_a_folder_that_has_changed_since_its_update(real):
    path = models.write_changed_weights(real.model_dir, real.folder / "latest", seed=1)
    real.client.update_weights(model_step=1, path=path)
    models.write_changed_weights(real.model_dir, path, seed=1)
    assert restart_worker(real).state == "ready", "the same weights were written again"
    models.write_changed_weights(real.model_dir, path, seed=2)
    real.restart_buffer()

    assert "has changed since" in str(restart_worker(real).error)

    real.client.update_weights(model_step=1, path=path)
    updates.assert_serves(real, 1, models.load(path))


@pytest.mark.parametrize(("earlier", "serves"), [(NORM, True), (OTHER, False)])
def test_a_restarted_worker_takes_some_tensors_only_if_it_has_the_rest(real, earlier, serves):
    model = models.load(real.model_dir)

    def send(name):
        model.get_parameter(name).data *= 1.5
        return real.client.update_weights(model_step=1, tensors={name: model.get_parameter(name)})

    send(earlier)
    restart_worker(real)

    if serves:
        send(NORM)
    else:
        with pytest.raises(rolloutd.WeightsRejected, match=r"nothing was sent.* needs them all"):
            send(NORM)
        real.client.update_weights(model_step=1, model=model)
    updates.assert_serves(real, 1, model)


def test_a_late_worker_does_not_serve_a_folder_of_some_tensors_over_other_weights(cluster):
    buffer = cluster.start()
    for step, name in enumerate((OTHER, NORM), 1):
        cluster.batch(step)
        save_file({name: torch.rand(64)}, cluster.checkpoint(step) / "model.safetensors")
        cluster.update(step)

    cluster.start_inference(late := cluster.add_simulator())

    until(lambda: any("needs them all" in str(w.error) for w in buffer.status().workers))
    assert "/update_weights_from_disk" not in late.paths


def test_a_worker_without_the_rest_does_not_keep_some_tensors_from_the_others(real):
    model = wrappers.changed(real.model_dir, 1).eval()
    real.client.update_weights(model_step=1, model=model)
    real.start_inference(late := real.add_simulator(scores_prompts=False))
    until(lambda: sum(bool(w.instance) for w in real.client.status().workers) == 2)
    model.model.norm.weight.data *= 1.5

    with pytest.warns(UserWarning, match=f"{late.port} .* needs them all"):
        real.client.update_weights(model_step=1, tensors={NORM: model.model.norm.weight})

    updates.assert_serves(real, 1, model)
    assert late.state.engine.version == "mixed"


def test_a_checkpoint_that_the_client_did_not_write_is_not_overwritten(real):
    theirs = shutil.copytree(real.model_dir, real.folder / "theirs")
    before = contents_of(theirs)

    with pytest.raises(rolloutd.InvalidRequest, match="did not write"):
        real.client.update_weights(model_step=1, model=wrappers.changed(theirs, 1), path=theirs)

    assert contents_of(theirs) == before


def test_a_call_that_fails_leaves_the_serving_folder_whole(real, monkeypatch):
    path, (first, second) = real.folder / "w", (wrappers.changed(real.model_dir, n) for n in (1, 2))
    real.client.update_weights(model_step=1, model=first, path=path)
    before = contents_of(path)

    def fill_disk(*_):
        raise OSError("No space left on device")

    with pytest.raises(rolloutd.Conflict):
        real.client.update_weights(model_step=7, model=second, path=path)
    monkeypatch.setattr(folders, "save_file", fill_disk)
    with pytest.raises(rolloutd.InvalidRequest, match="No space"):
        real.client.update_weights(model_step=1, model=second, path=path)

    assert contents_of(path) == before


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_one_value_that_is_no_number_is_refused_though_no_logprob_shows_it(cluster, dtype, value):
    buffer = cluster.start(simulator={"scores_prompts": False})
    cluster.batch(1)
    model = models.load(cluster.model_dir).to(dtype)
    model.model.embed_tokens.weight.data[0, -1] = value  # Of the padding token.
    model.save_pretrained(cluster.folder / "saved")

    with pytest.raises(rolloutd.WeightsRejected, match=r"not numbers .*embed_tokens"):
        buffer.update_weights(model_step=1, path=cluster.folder / "saved")
    written = {"model": model, "path": cluster.folder / "written"}
    for way in {"model": model}, written, {"tensors": model.state_dict()}:
        with pytest.raises(rolloutd.InvalidRequest, match=r"not numbers .*embed_tokens"):
            buffer.update_weights(model_step=1, **way)
    assert buffer.status().model_step == 0


def test_an_adapter_of_nans_is_refused(cluster):
    simulator = {"enable_lora": True, "scores_prompts": False}
    buffer = cluster.start(simulator=simulator, inference={"lora": True})
    cluster.batch(1)
    adapters.adapted(cluster.model_dir, 1, spread=torch.nan).save_pretrained(cluster.folder / "nan")

    with pytest.raises(rolloutd.WeightsRejected, match=r"not numbers.*old weights keep serving"):
        buffer.update_weights(model_step=1, path=cluster.folder / "nan")


def test_weights_whose_names_cannot_be_checked_are_refused(cluster):
    weights = load_file(cluster.model_dir / "model.safetensors")
    cluster.model_dir = shutil.copytree(cluster.model_dir, cluster.folder / "base")
    buffer = cluster.start()
    cluster.batch(1)
    torch.save(weights, (pickled := cluster.checkpoint("pickled")) / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    reference = cluster.model_dir / "model.safetensors"
    reference.rename(cluster.checkpoint(1) / "model.safetensors")

    for path in pickled, cluster.folder / "weights-1":
        with pytest.raises(rolloutd.WeightsRejected, match=r"weights_check\.names to false"):
            buffer.update_weights(model_step=1, path=path)

    save_file(weights, reference)
    assert cluster.update(1).confirmed_workers, "the failure to read the model is not remembered"
