"""The forms in which trainers hold a model. Each gives the wrapped model and its plain twin.

Run as a program, it is one of two FSDP2 ranks: ADDRESS MODEL FOLDER RANK STEP FORM...
"""

import contextlib
import copy
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import rolloutd
from tests.support import models


def changed(path, seed):
    model = models.load(path)
    torch.manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return model.train()


def plain(model):
    return model, copy.deepcopy(model).eval()


def ddp(model):
    return DistributedDataParallel(model), plain(model)[1]


def compiled(model):
    twin, layers = plain(model)[1], model.model.layers
    with warnings.catch_warnings(action="ignore"):  # torch's compiler imports deprecated parts.
        layers[0] = checkpoint_wrapper(layers[0])
        layers[1].mlp = torch.compile(layers[1].mlp, backend="eager")
        return torch.compile(DistributedDataParallel(model), backend="eager"), twin


def lora(model, **options):
    import peft

    targets = {"target_modules": ["q_proj", "o_proj"]}
    if hasattr(model.model.layers[0].mlp, "experts"):
        targets["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    with warnings.catch_warnings(action="ignore"):
        wrapped = peft.get_peft_model(model, peft.LoraConfig(**targets | options))
    with torch.no_grad():
        for parameter in wrapped.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    return wrapped, copy.deepcopy(wrapped).merge_and_unload().eval()


def dora_with_a_trained_head(model):
    return lora(model, use_dora=True, modules_to_save=["lm_head"], target_parameters=None)


@contextlib.contextmanager
def process_group(folder, rank=0, world=1):
    dist.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=world)
    try:
        yield
    finally:
        dist.destroy_process_group()


def sharded_rank(address, model_dir, folder, rank, step, *forms):
    """Sends a step for each form, saves its twin in FOLDER/twin-STEP, and takes the next batch."""
    folder, rank = Path(folder), int(rank)
    with process_group(folder, rank, 2), rolloutd.Client(address) as buffer:
        for number, form in enumerate(forms, int(step)):
            model, twin = (lora if "lora" in form else plain)(changed(model_dir, number))
            if "alone" in form:  # The run serves the adapter over its own model.
                model, twin = lora(models.load(model_dir), target_modules="all-linear")
            for layer in [m for m in model.modules() if type(m).__name__.endswith("DecoderLayer")]:
                fully_shard(layer)
            fully_shard(model)
            try:
                buffer.update_weights(model_step=number + 1, model=model)
                sys.exit("a step that is ahead must be refused on every rank")
            except rolloutd.Conflict:
                pass
            path = folder / f"sharded-{number}" if "folder" in form else None
            way = {"path": folder / "sent", "delta": True} if "delta" in form else {"path": path}
            assert buffer.update_weights(model_step=number, model=model, **way).check_gap < 1e-3
            model(input_ids=torch.tensor([[1, 5]])).logits.sum().backward()  # It can still train.
            if rank == 0:
                twin.save_pretrained(folder / f"twin-{number}")
            buffer.produce_batch(batch_size=2, train_step=number + 1)


if __name__ == "__main__":
    sharded_rank(*sys.argv[1:])
