"""A worker that misses one small step is caught, and a sound one never is."""

import numpy as np
import pytest
import torch

import rolloutd
from rolloutd.inference.engines.transformers import loading
from tests.support import adapters, models, updates
from tests.support.cluster import task
from tests.support.loop import until


@pytest.fixture
def real(cluster):
    cluster.start(task(sampling={"max_tokens": 5}), workers=0, max_staleness=None)
    cluster.start_inference(engine="transformers")
    return cluster


def test_the_only_worker_is_caught_however_the_step_is_sent(real, monkeypatch):
    def skip_loads(patch):
        load = loading.load_model
        patch.setattr(loading, "load_model", lambda _, *rest: load(str(real.model_dir), *rest))
        patch.setattr(loading, "with_tensors", lambda old, _: old)

    updates.send_small_steps(real, monkeypatch, skip_loads)


def test_an_adapter_that_has_no_effect_is_caught(cluster, model_dir, monkeypatch):
    buffer = cluster.start(task(sampling={"max_tokens": 5}), workers=0, inference={"lora": True})
    cluster.start_inference(engine="transformers")
    cluster.batch(1)
    untrained, trained = (adapters.adapted(model_dir, 1, spread) for spread in (0, 1e-5))
    assert buffer.update_weights(model_step=1, model=untrained).confirmed_workers

    with monkeypatch.context() as patch:
        patch.setattr(loading, "attach_adapter", lambda *_: [])
        with pytest.raises(rolloutd.WeightsRejected, match="same as before"):
            buffer.update_weights(model_step=1, model=trained)

    assert buffer.update_weights(model_step=1, model=trained).check_gap < 1e-4


@pytest.mark.parametrize("has_checksums", [True, False])
def test_a_worker_that_missed_a_load_tries_again_by_itself(
    cluster, model_dir, caplog, has_checksums
):
    buffer = cluster.start(workers=2, simulator={"gives_checksums": has_checksums})
    cluster.batch(1)
    cluster.weights[1] = str(models.write_changed_weights(model_dir, cluster.folder / "1", seed=1))
    cluster.simulator.faults(miss_updates=1)

    with pytest.warns(UserWarning, match=f"{cluster.simulator.port} .* same as before"):
        buffer.update_weights(model_step=1, path=cluster.weights[1])

    cluster.until_ready(2)
    cluster.check_tokens(cluster.batch(2, size=16))
    assert caplog.text.count("logprobs alone") == (0 if has_checksums else 2)


def test_a_worker_that_the_trainers_own_load_missed_is_shown_up_by_the_others(cluster):
    no_gap_is_too_large = {"weights_check": {"tolerance": 100}}
    buffer = cluster.start(workers=3, inference=no_gap_is_too_large, max_staleness=None)
    reached, *missed = cluster.simulators

    def load(step, *simulators):
        buffer.pause_produce()
        for simulator in simulators:
            cluster.weights[step] = simulator.state.engine.weights = f"step {step}"
        buffer.continue_produce(model_step=step)

    def errors():
        return [worker.error for worker in buffer.status().workers if worker.state == "failed"]

    cluster.batch(1)
    load(1, reached)
    until(lambda: sum("missed the update" in error for error in errors()) == 2)
    cluster.check_tokens(cluster.batch(2, size=16))
    load(1, missed[0])  # The sound worker is rightly as it was, and the last is still behind.

    until(lambda: sum("same as before" in error for error in errors()) == 1)
    cluster.until_ready(2)
    cluster.check_tokens(cluster.batch(3, size=16))


@pytest.mark.parametrize(
    ("step", "expected"), [(0, "NONE"), (1e-12, "NONE"), (1e-7, "SLIGHT"), (1e-6, "CLEAR")]
)
def test_a_step_must_show_only_if_every_float_type_keeps_some_of_it(step, expected):
    from rolloutd.core.samples import change

    old = np.random.default_rng(0).normal(0, 0.02, 20_000).astype(np.float32)
    new = old + np.float32(step)
    types = torch.bfloat16, torch.float16, torch.float32

    assert change({"w": old}, {"w": new}).name == expected
    shows = all((torch.tensor(old).to(t) != torch.tensor(new).to(t)).any() for t in types)
    assert shows == (expected != "NONE")
    assert change({"w": old}, {"w": torch.tensor(old).bfloat16().float().numpy()}).name == "NONE"
