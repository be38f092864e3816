"""Gives the engines a random adapter, sees that it takes effect, and takes it off again."""

import asyncio
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from rolloutd.config import Config
from rolloutd.core.weights_check import gap
from rolloutd.doctor.examination import LABEL, NO_CHANGE, Examination
from rolloutd.doctor.findings import Failed, Skipped
from rolloutd.inference.engines.base import Refused
from rolloutd.inference.workers.adapter_names import layer_weights
from rolloutd.inference.workers.tensor_names import TensorNames
from rolloutd.model import adapters

_TARGETS = ("o_proj", "down_proj")  # Every engine adapts each of these alone.
_RANK = 8


async def check_adapter(examination: Examination, config: Config) -> str:
    engine = examination.engine
    await engine.load_adapter("", LABEL)  # A server that cannot serve adapters refuses even this.
    names = TensorNames(config.model, enabled=True)
    weights = await asyncio.to_thread(lambda: layer_weights(names.reference))
    base = await examination.score()
    with _random_adapter(weights, config.state_dir) as path:
        try:
            await engine.load_adapter(path, LABEL)
            adapted = await examination.score()
        except Refused as refusal:
            if engine.host:
                raise Skipped(f"{engine.host} may not share state_dir: {refusal}") from None
            raise
        finally:
            await engine.load_adapter("", LABEL)
    if not base:
        return "an adapter was loaded and unloaded"
    if not (change := gap(adapted, base)) >= NO_CHANGE:
        raise Failed("it reported success, and its logprobs did not change")
    if gap(await examination.score(), base) > change / 2:
        raise Failed("its logprobs are not the base model's again once the adapter is unloaded")
    return "an adapter took effect, and was unloaded"


@contextmanager
def _random_adapter(weights: dict[str, tuple[int, ...]], root: Path) -> Iterator[str]:
    target = next((t for t in _TARGETS if any(name.endswith(f".{t}") for name in weights)), None)
    if target is None:
        raise Skipped(f"the model has no safetensors with {' or '.join(_TARGETS)} to adapt")
    random, tensors = np.random.default_rng(0), {}
    for module, (rows, columns) in weights.items():
        if module.endswith(f".{target}"):
            down, up = adapters.tensor_names(module)
            tensors[down] = random.standard_normal((_RANK, columns), np.float32) / columns**0.5
            tensors[up] = random.standard_normal((rows, _RANK), np.float32) / _RANK
    settings = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK, "target_modules": [target]}
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root.absolute()) as folder:
        shutil.copymode(root, folder)  # An attached server may run as another user.
        Path(folder, adapters.CONFIG_FILE).write_text(json.dumps(settings))
        Path(folder, adapters.WEIGHTS_FILE).write_bytes(save(tensors))
        yield folder
