"""Logprobs in chunks, against a plain forward pass. Run as a program, this file is one rank."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import rolloutd
from rolloutd import losses
from rolloutd.core.images import decode
from tests.losses.batches import batch_of, random_groups
from tests.project.test_docs import ROOT
from tests.support import vision

VOCABULARY = 101


def tiny(kind="Llama", **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
    config = getattr(transformers, f"{kind}Config")(
        **sizes, initializer_range=0.3, bos_token_id=1, eos_token_id=2, **settings
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


def with_lora():
    from peft import LoraConfig, get_peft_model

    settings = LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    return get_peft_model(tiny(), settings)


def with_checkpointing():
    model = tiny(tie_word_embeddings=True)
    model.activation_checkpointing_enable()
    return model


def plainly(model, part, temperatures, processor=None):
    logits = model(**part.model_inputs(processor), use_cache=False).logits[:, :-1]
    if processor:
        logits[..., model.config.image_token_id] = -torch.inf
    each = torch.distributions.Categorical(
        logits=logits / torch.tensor(temperatures)[:, None, None]
    )
    kept = part.loss_mask[:, 1:] == 1
    return each.log_prob(part.input_ids[:, 1:])[kept], each.entropy()[kept]


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return [one.grad for one in model.parameters() if one.requires_grad]


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|embedding layers)")
@pytest.mark.parametrize(
    "make",
    [
        tiny,
        with_lora,
        with_checkpointing,
        lambda: tiny("Gemma2", final_logit_softcapping=2.0),
        lambda: tiny("Granite", logits_scaling=4.0),
        lambda: tiny("Cohere", logit_scale=0.25),
    ],
)
def test_scores_and_their_gradient_are_those_of_the_whole_logits(make):
    model, batch = make(), batch_of(random_groups(2, most_sequences=2))
    padded = batch.padded().to_torch()
    given = [[0.7, 0, 1.3][row % 3] for row in range(len(padded.input_ids))]
    logprobs, entropy = plainly(model, padded, [own or 1 for own in given])
    expected = gradients(model, logprobs.sin().mean())

    for part in padded, batch.packed().to_torch():
        scores, kept = losses.score(model, part, temperature=given, chunk_tokens=5), part.loss_mask
        assert_close(scores.logprobs[kept == 1], logprobs, atol=1e-4, rtol=0)
        assert_close(scores.entropy[kept == 1], entropy, atol=1e-4, rtol=0)
        assert not torch.stack(scores)[:, kept == 0].any()
        assert_close(gradients(model, scores.logprobs[kept == 1].sin().mean()), expected)


def test_a_token_with_a_sampling_mask_is_scored_over_that_alone():
    """Every third sequence has no masks, and some tokens that have one are not trained on."""
    model, groups = tiny(), random_groups(2, most_sequences=2)
    sequences = [one for group in groups for own in group.rollouts for one in own.sequences]
    for one in sequences[1::3] + sequences[2::3]:
        lists = [[*range(token % 3), token, 100] for token in one.response_ids]
        one.columns["sampling_mask"] = rolloutd.Ragged.of_ids(lists)
    padded, packed = batch_of(groups).padded().to_torch(), batch_of(groups).packed().to_torch()
    logits = model(**padded.model_inputs(None)).logits.flatten(0, 1) / 0.7
    masks, ids, each = padded.columns["sampling_mask"].tolist(), padded.input_ids.flatten(), []
    for place in padded.loss_mask.flatten().nonzero()[:, 0].tolist():
        kept = masks[place] or list(range(VOCABULARY))
        over = torch.distributions.Categorical(logits=logits[place - 1, kept])
        each.append((over.logits[kept.index(ids[place])], over.entropy()))
    logprobs, entropy = map(torch.stack, zip(*each, strict=True))
    expected = gradients(model, logprobs.sin().mean())

    for part in padded, packed:
        scores, kept = losses.score(model, part, temperature=0.7, chunk_tokens=5), part.loss_mask
        assert_close(scores.logprobs[kept == 1], logprobs, atol=1e-4, rtol=0)
        assert_close(scores.entropy[kept == 1], entropy, atol=1e-4, rtol=0)
        assert_close(gradients(model, scores.logprobs[kept == 1].sin().mean()), expected)
    nothing = replace(packed, loss_mask=packed.loss_mask * 0)
    assert not losses.score(model, nothing, temperature=0.7).logprobs.any()


def test_one_chunks_logits_exist_at_a_time_forward_and_backward():
    model, part = tiny(), batch_of(random_groups(6)).packed().to_torch()
    sizes, rows_alive = {}, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), named=None):
            made = function(*arguments, **named or {})
            # The head's weight, when it is transposed, has 16 rows.
            if torch.is_tensor(made) and made.shape[-1:] == (VOCABULARY,) and len(made) != 16:
                sizes[StorageWeakRef(made.untyped_storage())] = made.numel() // VOCABULARY
                rows_alive.append(sum(n for own, n in sizes.items() if not own.expired()))
            return made

    with Watch():
        losses.score(model, part, temperature=1, chunk_tokens=2).logprobs.sum().backward()

    assert 2 <= max(rows_alive) <= 12 < part.loss_mask.sum() / 4


def test_images_reach_the_model(model_dir, tmp_path):
    path = vision.write_smolvlm(tmp_path, model_dir)
    model, processor = vision.load(path), transformers.AutoProcessor.from_pretrained(path)
    picture = vision.picture(0)
    prompt = processor(text="<image>", images=[decode(picture)])["input_ids"][0]
    rollout = rolloutd.Rollout(response_ids=[7, 8], logprobs=[0, 0], model_step=0, reward=0)
    batch = batch_of([rolloutd.Group(prompt_ids=prompt, rollouts=[rollout])])
    part = replace(batch.padded().to_torch(), images=[[picture]])

    scores = losses.score(model, part, temperature=1, processor=processor)

    assert_close(scores.logprobs[0, -2:], plainly(model, part, [1], processor)[0])
    with pytest.raises(rolloutd.InvalidRequest, match="needs processor="):
        losses.score(model, part, temperature=1)


def test_a_model_that_does_more_to_its_logits_is_refused_and_left_as_it_was():
    model, part = tiny(), batch_of(random_groups(1)).padded().to_torch()
    forward = model.forward

    def doubled(**inputs):
        output = forward(**inputs)
        return replace(output, logits=output.logits * 2)

    model.forward = doubled
    with pytest.raises(rolloutd.InvalidRequest, match="score_hidden"):
        losses.score(model, part, temperature=1)
    with pytest.raises(rolloutd.InvalidRequest, match="temperature is a number from 0"):
        losses.score(model, part, temperature=-1)
    assert model(input_ids=part.input_ids).logits.shape == (*part.input_ids.shape, VOCABULARY)


@pytest.mark.slow
@pytest.mark.timeout(240)
def test_two_ranks_under_ddp_and_fsdp2_get_the_gradient_of_one(tmp_path):
    command = [sys.executable, "-m", "tests.losses.test_scoring", str(tmp_path)]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, rank], cwd=ROOT, env=env) for rank in "01"]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


def sharded(model, *, head):
    for module in [*model.model.layers, *[model.lm_head] * head, model]:
        fully_shard(module, reshard_after_forward=True)
    return model


def run_rank(folder, rank):
    def loss(model, part):
        logprobs = losses.score(model, part, temperature=0.7, chunk_tokens=3).logprobs
        return losses.cispo(logprobs, part).value

    torch.distributed.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=2)
    batch = batch_of(random_groups(2, most_sequences=2))
    parts = [part.to_torch() for part in batch.micro_batches(25, packed=True)]
    nothing = replace(parts[0], loss_mask=parts[0].loss_mask * 0)
    own_parts = [*parts, *[nothing] * (2 - len(parts) % 2)][rank::2]
    for tied, wrap in [
        (True, DistributedDataParallel),
        (True, lambda model: sharded(model, head=False)),
        (False, lambda model: sharded(model, head=True)),
    ]:
        plain, model = tiny(tie_word_embeddings=tied), wrap(tiny(tie_word_embeddings=tied))
        for part in own_parts:
            (2 * loss(model, part)).backward()
        found = [own.grad for own in model.parameters()]
        found = [own.full_tensor() if isinstance(own, DTensor) else own for own in found]
        assert_close(found, gradients(plain, loss(plain, batch.padded().to_torch())))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    run_rank(sys.argv[1], int(sys.argv[2]))
