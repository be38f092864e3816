"""`update_weights(model=)`, against the transformers engine and a separate forward pass."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import rolloutd
from rolloutd.client.weights.folders import write_folder
from rolloutd.client.weights.models import ModelWeights
from rolloutd.model.files import load_model_files
from tests.support import models, updates, wrappers
from tests.support.cluster import Cluster, task


@pytest.fixture(params=["dense", "experts"])
def model_path(request, model_dir, tmp_path):
    return model_dir if request.param == "dense" else models.write_experts(tmp_path / "experts")


@pytest.fixture
def running(loop, tmp_path, redis_url, model_path):
    cluster = Cluster(loop, tmp_path, redis_url, model_path, load_model_files(str(model_path)))
    cluster.start(task(sampling={"max_tokens": 5}), workers=0, max_staleness=None)
    cluster.start_inference(engine="transformers")
    yield cluster
    cluster.close()


@pytest.mark.slow
def test_a_model_is_taken_as_it_is_trained_and_is_left_as_it_was(running):
    forms = ["plain", "ddp", "compiled", "lora", "dora_with_a_trained_head"]

    updates.send_wrapped_models(running, *(getattr(wrappers, form) for form in forms))


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_two_fsdp2_ranks_send_one_model(running):
    updates.send_sharded_models(running, "broadcast", "folder", "lora broadcast")


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_two_fsdp2_ranks_send_deltas(running):
    updates.send_sharded_models(running, "delta", "delta")

    assert list(running.folder.glob("fsdp/sent/*/step-2-*/model.safetensors.patch"))


def test_what_an_engine_would_skip_is_refused(running):
    updates.send_what_would_not_load(running)
    updates.send_a_part(running)


@pytest.mark.parametrize("model_path", ["dense"], indirect=True)
def test_a_model_that_the_workers_do_not_reproduce_never_serves(running):
    running.batch(1)
    model = wrappers.changed(running.model_dir, 1)
    model.lm_head.register_forward_hook(lambda _, __, logits: 3 * logits)  # No tensor says so.

    with pytest.raises(rolloutd.WeightsRejected, match=r"trainer's model by .* will load them"):
        running.client.update_weights(model_step=1, model=model)

    groups = running.batch(2).groups
    assert models.worst_logprob_error(groups, {0: models.load(running.model_dir)}) < 1e-3


@pytest.mark.parametrize("model_path", ["dense"], indirect=True)
def test_weights_that_are_not_numbers_are_refused(running):
    running.batch(1)
    model = wrappers.changed(running.model_dir, 1)
    model.model.norm.weight.data[0] = torch.nan
    model.save_pretrained(running.folder / "nan")

    with pytest.raises(rolloutd.InvalidRequest, match="not numbers"):
        running.client.update_weights(model_step=1, model=model)
    with pytest.raises(rolloutd.WeightsRejected, match="not numbers"):
        running.client.update_weights(model_step=1, path=running.folder / "nan")


SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
}
FEW = {"n_routed_experts": 4, "first_k_dense_replace": 1, "num_experts_per_tok": 2}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gpt2", {}),
        ("gpt_neox", {}),
        ("mixtral", {}),
        ("glm4_moe", FEW),
        ("deepseek_v3", FEW),
        ("gpt_oss", {"num_local_experts": 4}),
        ("qwen3_next", {"num_experts": 4}),
    ],
)
def test_the_folder_is_what_save_pretrained_writes(tmp_path, monkeypatch, kind, settings):
    monkeypatch.setattr("rolloutd.client.weights.folders.SHARD_BYTES", 10_000)
    config = transformers.AutoConfig.for_model(kind, **SMALL | settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model = models.load(tmp_path)
    expected = {k: t.clone() for k, t in load_file(tmp_path / "model.safetensors").items()}

    write_folder(ModelWeights(model), tmp_path)

    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 1
    assert all("-of-" in shard.name for shard in shards), "the earlier file is gone"
    assert {shard.stat().st_mode for shard in shards} == {(tmp_path / "config.json").stat().st_mode}
    written = {name: tensor for shard in shards for name, tensor in load_file(shard).items()}
    torch.testing.assert_close(written, expected, rtol=0, atol=0)
    torch.testing.assert_close(models.load(tmp_path).state_dict(), model.state_dict())
