"""A tiny model with a byte-level tokenizer, made on the spot, and reference logprobs."""

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoModelForCausalLM,
    DynamicCache,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Qwen3MoeConfig,
    Qwen3MoeForCausalLM,
)

BOS, EOS = 1, 2
FIRST_WORD = 3 + 256  # The 64 tokens from here, " 0" to " 63", are what the simulator writes.
VOCAB_SIZE = FIRST_WORD + 64
CONTEXT = 4096

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def write_model(path, seed=0):
    """Its tokenizer adds a BOS, and its chat template writes one too."""
    pieces = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"Ġ{number}" for number in range(64)]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE,
    ).save_pretrained(path)

    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=CONTEXT,
        initializer_range=0.1,
        bos_token_id=BOS,
        eos_token_id=EOS,
        num_experts_per_tok=2,  # Only the simulator heeds this.
    )
    LlamaForCausalLM(config).save_pretrained(path)
    return path


def write_experts(path):
    """A mixture of experts with the same tokenizer. transformers fuses them, and files do not."""
    write_model(path)
    config = Qwen3MoeConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=64,
        intermediate_size=128,
        moe_intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=32,
        num_experts=4,
        num_experts_per_tok=2,
        norm_topk_prob=True,
        max_position_embeddings=CONTEXT,
        initializer_range=0.1,
        bos_token_id=BOS,
        eos_token_id=EOS,
    )
    Qwen3MoeForCausalLM(config).save_pretrained(path)
    return path


def load(path):
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).eval()


def write_changed_weights(source, path, seed):
    model = load(source)
    torch.manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.02 * parameter.std() * torch.randn_like(parameter)
    model.save_pretrained(path)
    return path


@torch.inference_mode()
def forward_logprobs(model, prompt_ids, response_ids, temperature=1.0, banned=()):
    """From one plain forward pass: no cache, no batch and no padding."""
    ids = torch.tensor(np.concatenate([prompt_ids, response_ids])).long()
    logits = model(ids[None, :-1], logits_to_keep=len(response_ids)).logits[0]
    logits[:, list(banned)] = -torch.inf  # As `min_tokens` bans the end-of-sequence token.
    logprobs = (logits / temperature).log_softmax(-1)
    return logprobs.gather(-1, ids[len(prompt_ids) :, None])[:, 0].numpy()


@torch.inference_mode()
def carried_logprobs(model_by_step, sequence, banned=()):
    """Each token comes from its own step's model, which goes on from the earlier models' cache."""
    ids = torch.tensor(np.concatenate([sequence.prompt_ids, sequence.response_ids])).long()
    cache, fed, found = DynamicCache(), 0, []
    for place, step in enumerate(sequence.response_model_steps, len(sequence.prompt_ids)):
        logits = model_by_step[step](ids[None, fed:place], cache=cache).logits[0, -1]
        logits[list(banned)], fed = -torch.inf, place
        found.append(float(logits.log_softmax(-1)[ids[place]]))
    return np.array(found)


def worst_logprob_error(groups, model_by_step, temperature=1.0, banned=()):
    """Holds each token against the weights that its model step names."""
    errors = []
    for group in groups:
        for rollout in group.rollouts:
            for step in np.unique(rollout.response_model_steps):
                expected = forward_logprobs(
                    model_by_step[step], group.prompt_ids, rollout.response_ids, temperature, banned
                )
                own = rollout.response_model_steps == step
                errors.append(np.abs(expected - rollout.logprobs)[own].max())
    return max(errors)


@torch.inference_mode()
def mask_error(model, sequence, sampling, tokens=slice(None)):
    """How far the logprobs are from those over each mask. The masks must be the likeliest ids."""
    ids = torch.tensor(np.concatenate([sequence.prompt_ids, sequence.response_ids])).long()
    logits = model(ids[None, :-1], logits_to_keep=len(sequence.response_ids)).logits[0]
    every, errors = (logits.double() / sampling.temperature).log_softmax(-1), []
    masks = sequence.columns["sampling_mask"].tolist()
    for place in np.arange(len(masks))[tokens]:
        own, mask = every[place], masks[place]
        ranked = own.sort(descending=True).values
        ahead = ranked.exp().cumsum(0) - ranked.exp()
        least, most = (int((ahead < sampling.top_p + slack).sum()) for slack in (-1e-3, 1e-3))
        assert min(least, sampling.top_k) <= len(set(mask)) <= min(most, sampling.top_k)
        assert own[mask].min() > ranked[len(mask) - 1] - 1e-3
        expected = own[sequence.response_ids[place]] - own[mask].logsumexp(0)
        errors.append(abs(float(expected) - sequence.logprobs[place]))
    return max(errors)
