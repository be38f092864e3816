"""peft models for runs under `inference.lora`, and checks that hold for every real engine."""

import json
import warnings

import peft
import pytest
import torch

import rolloutd
from tests.support import models
from tests.support.updates import assert_serves


def adapted(model_dir, seed, spread=0.05, **options):
    """A model whose adapter has been trained, as far as anyone can tell."""
    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | options
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(models.load(model_dir), peft.LoraConfig(**settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += spread * torch.randn_like(parameter)
    return model.eval()


def simulated(cluster, step, **config):
    """A folder that the simulator accepts as this step's adapter."""
    (path := cluster.folder / f"adapter-{step}").mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4} | config
    (path / "adapter_config.json").write_text(json.dumps(config))
    (path / "adapter_model.safetensors").touch()
    cluster.weights[step] = f"{cluster.model_dir} + {path}"
    return path


def send_adapters(cluster, spread=0.05):
    """Each way of sending one gives peft's own logprobs, and so does going back to the base."""
    buffer, base = cluster.client, models.load(cluster.model_dir)
    assert models.worst_logprob_error(cluster.batch(1).groups, {0: base}) < 1e-3
    attention = {"target_modules": r".*\.(q_proj|v_proj)", "use_rslora": True}
    for step, options in enumerate([{}, attention, {"r": 16}], 1):
        model, path = (
            adapted(cluster.model_dir, step, spread, **options),
            cluster.folder / str(step),
        )
        if step == 1:
            model.save_pretrained(path)
        ways = {"path": path}, {"model": model, "path": path}, {"model": model}

        result = buffer.update_weights(model_step=step, **ways[step - 1])

        scored = models.forward_logprobs(model, result.check_ids[:1], result.check_ids[1:])
        assert result.check_logprobs == pytest.approx(scored, abs=1e-3)
        assert_serves(cluster, step, model)
    assert {file.name for file in (cluster.folder / "2").iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
    }

    with warnings.catch_warnings(action="ignore"):  # There is nothing to free on a CPU.
        buffer.release_memory()
    buffer.restore_memory()
    with pytest.raises(rolloutd.WeightsRejected, match="is no adapter"):
        buffer.update_weights(model_step=4, path=cluster.folder)
    assert models.worst_logprob_error(cluster.batch(5).groups, {3: model}) < 1e-3

    buffer.start(fresh=True)
    assert models.worst_logprob_error(cluster.batch(1).groups, {0: base}) < 1e-3
