"""Tiny vision-language models with random weights, and pictures for them."""

import base64
import io

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support import models

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}"
    "{{ eos_token if m.role == 'assistant' }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_TEXT = {
    **{"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 4, "initializer_range": 0.1},
    **{"max_position_embeddings": models.CONTEXT, "pad_token_id": 0},
    **{"bos_token_id": models.BOS, "eos_token_id": models.EOS},
}


def picture(seed, size=(32, 32), kind="PNG"):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def uri(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def url_part(data):
    return {"type": "image_url", "image_url": {"url": uri(data)}}


def _tokenizer(text_model, specials, mark):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(text_model)
    tokenizer.add_tokens(specials, special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace("IMAGE", mark)
    return tokenizer


def write_smolvlm(path, text_model):
    """Like SmolVLM, it cuts a picture into tiles, with markers between their tokens."""
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    specials = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    tokenizer = _tokenizer(text_model, [*specials, *tiles], "<image>")
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
    )
    template = tokenizer.chat_template
    transformers.Idefics3Processor(images, tokenizer, 4, template).save_pretrained(path)
    config = transformers.Idefics3Config(
        text_config={"model_type": "llama", "vocab_size": len(tokenizer), **_TEXT},
        vision_config={
            **{"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1},
            **{"num_attention_heads": 2, "image_size": 16, "patch_size": 4},
        },
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        initializer_range=0.1,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(path)
    return path


def write_qwen(path, text_model):
    """Qwen2.5-VL, whose positions for an image's tokens are on a grid."""
    names = {"image": "image_pad", "video": "video_pad"}
    names |= {"vision_start": "vision_start", "vision_end": "vision_end"}
    specials = {key: f"<|{name}|>" for key, name in names.items()}
    mark = "<|vision_start|><|image_pad|><|vision_end|>"
    tokenizer = _tokenizer(text_model, list(specials.values()), mark)
    images = transformers.Qwen2VLImageProcessorPil(min_pixels=56 * 56, max_pixels=112 * 112)
    template = tokenizer.chat_template
    transformers.Qwen2_5_VLProcessor(images, tokenizer, None, template).save_pretrained(path)
    images.save_pretrained(path)  # SGLang's processor takes its settings for videos from this.
    rope = {"rope_type": "default", "rope_theta": 10_000, "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2_5_VLConfig(
        text_config={"vocab_size": len(tokenizer), "rope_parameters": rope, **_TEXT},
        vision_config={
            **{"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2},
            **{"out_hidden_size": 64, "fullatt_block_indexes": [0], "initializer_range": 0.1},
        },
        **{f"{key}_token_id": tokenizer.convert_tokens_to_ids(t) for key, t in specials.items()},
    )
    torch.manual_seed(0)
    transformers.Qwen2_5_VLForConditionalGeneration(config).save_pretrained(path)
    return path


def real_smolvlm(path):
    """With one tile for a picture. The 17 that it takes by default are too slow on a CPU."""
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    load(name).save_pretrained(path)
    transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False).save_pretrained(path)
    return path


def load(path):
    return transformers.AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32)


@torch.no_grad()
def write_changed_weights(source, path, spread=0.02):
    torch.manual_seed(1)
    for parameter in (model := load(source)).parameters():
        parameter += spread * torch.randn_like(parameter)
    model.save_pretrained(path)
    return path


@torch.no_grad()
def worst_logprob_error(tensors, model_by_step, processor, banned=(), temperature=1.0):
    """As a trainer would find it. Each token is held against the weights of its model step."""
    inputs, errors = tensors.model_inputs(processor), []
    for step, model in model_by_step.items():
        logits = model(**inputs).logits[:, :-1] / temperature
        names = ("image_token_id", "video_token_id", "vision_start_token_id")
        media = [getattr(model.config, name) for name in names if hasattr(model.config, name)]
        logits[..., [*media, *banned]] = -torch.inf
        logprobs = logits.log_softmax(-1).gather(-1, inputs["input_ids"][:, 1:, None])[..., 0]
        own = tensors.model_steps[:, 1:] == step
        errors += np.abs(logprobs.numpy() - tensors.old_logprobs[:, 1:])[own].tolist()
    assert len(errors) == tensors.loss_mask.sum()
    return max(errors)


def shows_a_picture(context):
    """An environment."""
    parts = [{"type": "text", "text": "And this?"}, url_part(picture(context.turn, (32, 12)))]
    return [{"role": "user", "content": parts}] if context.turn < 3 else None


def screenshot() -> list:
    """Takes a picture of the screen."""
    return [url_part(picture(7))]
