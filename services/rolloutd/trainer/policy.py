"""Loads a transformers model for training, and shards it.

The model stays in evaluation mode, since dropout would move the ratio away from 1. Trained weights
are kept in float32, as a step of 1e-6 is lost in bfloat16.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from rolloutd.client.weights.unwrapping import reshard
from rolloutd.config import Config
from rolloutd.config.train import Lora, Train
from rolloutd.errors import SetupError, brief
from rolloutd.trainer.ranks import Ranks

_SAMPLED_VALUES = 4_096


def load_processor(config: Config) -> Any:
    """None for a model that takes only text."""
    trust: dict[str, Any] = {"trust_remote_code": config.trust_remote_code}
    with _loading(config):
        kind = type(transformers.AutoConfig.from_pretrained(config.model, **trust))
        if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoProcessor.from_pretrained(config.model, **trust)
    return None


def load_model(config: Config, settings: Train, *, images: bool) -> Any:
    kind: Any = (
        transformers.AutoModelForImageTextToText if images else transformers.AutoModelForCausalLM
    )
    with _loading(config):
        return kind.from_pretrained(
            config.model,
            dtype="auto",
            attn_implementation=settings.attention,
            trust_remote_code=config.trust_remote_code,
        )


def digest(model: Any) -> str:
    """Of values from all over each tensor. It tells models apart, wherever their folders lie."""
    found = hashlib.sha256()
    for _, own in sorted(model.named_parameters(), key=lambda pair: pair[0]):
        values = own.detach().flatten()
        found.update(values[:: len(values) // _SAMPLED_VALUES + 1].float().numpy().tobytes())
    return found.hexdigest()


def prepare(model: Any, settings: Train, ranks: Ranks, *, images: bool, frozen: bool) -> Any:
    """A `frozen` one is the reference of the KL term."""
    decoder = model.get_decoder() if images else model
    kinds = {*(model._no_split_modules or ()), *(decoder._no_split_modules or ())}
    layers = [module for module in decoder.modules() if type(module).__name__ in kinds]

    # Only the language model learns. A rank whose micro-batch has no image would have no gradient
    # for the rest, and FSDP2 needs the same gradients on every rank.
    model.requires_grad_(False)
    if settings.lora and not frozen:
        model = _with_adapter(model, decoder, settings.lora)
    elif not frozen:
        decoder.requires_grad_(True)
        model.get_output_embeddings().requires_grad_(True)

    on_gpu, recompute = ranks.device.type == "cuda", settings.activation_checkpointing
    if on_gpu if recompute is None else recompute:
        for layer in layers:  # transformers' own switch works only in training mode.
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    is_mixed = settings.precision == "bfloat16" or (settings.precision == "auto" and on_gpu)
    if ranks.world == 1 and not is_mixed:
        return model.to(ranks.device, torch.float32).eval()
    mesh = init_device_mesh(ranks.device.type, (ranks.world,))
    mixed = MixedPrecisionPolicy(torch.bfloat16 if is_mixed else None, reduce_dtype=torch.float32)
    for module in *reversed(layers), model:  # One at a time, so no rank holds it all in float32.
        fully_shard(module.float(), mesh=mesh, mp_policy=mixed)
    return model.eval()


def should_pack(model: Any, settings: Train, device: torch.device, *, images: bool) -> bool:
    # With plain attention, a packed row costs the square of its whole length.
    is_faster = any(name in (settings.attention or "") for name in ("flash", "flex"))
    if not (is_faster if settings.packed is None else settings.packed):
        return False
    can_pack = not images and keeps_sequences_apart(model, device)
    if settings.packed and not can_pack:
        raise SetupError("train.packed is true, but this model cannot keep packed sequences apart")
    return can_pack


@torch.no_grad()
def keeps_sequences_apart(model: Any, device: torch.device) -> bool:
    """Tries it, since a recurrent layer or a convolution would mix them with no error."""

    def effect_of_first_on_second(positions: list[int]) -> float:
        one, other = (
            model(
                input_ids=torch.tensor([[*first, 30, 31, 32, 33]], device=device),
                position_ids=torch.tensor([positions], device=device),
                use_cache=False,
            ).logits[0, 4:]
            for first in (range(10, 14), range(20, 24))
        )
        return float((one - other).abs().max())

    apart, joined = map(effect_of_first_on_second, ([0, 1, 2, 3] * 2, list(range(8))))
    reshard(model)
    return apart < joined / 1000


@contextmanager
def _loading(config: Config) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        raise SetupError(f"cannot load the model '{config.model}': {brief(error)}") from error


def _with_adapter(model: Any, decoder: Any, lora: Lora) -> Any:
    from peft import LoraConfig, get_peft_model

    linear = torch.nn.Linear, transformers.Conv1D
    inside = set(decoder.modules()) - {model.get_output_embeddings()}
    found = [n for n, own in model.named_modules() if own in inside and isinstance(own, linear)]
    endings = {name.rpartition(".")[2] for name in found}
    if unknown := set(lora.modules) - endings:
        raise SetupError(
            f"train.lora.modules: the model has no {', '.join(sorted(unknown))}; the choices are "
            f"{', '.join(sorted(endings))}"
        )
    targets = [name for name in found if name.rpartition(".")[2] in (lora.modules or endings)]
    torch.manual_seed(0)  # Each rank keeps a shard of the same random matrices.
    adapter = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets)
    return get_peft_model(model, adapter)
