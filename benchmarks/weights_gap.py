"""How far apart the fixed sequence's logprobs are for sound weights, and for spoiled ones.

python -m benchmarks.weights_gap HuggingFaceTB/SmolLM2-135M-Instruct openai-community/gpt2
"""

import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from rolloutd.buffer.loop.agreement import fixed_sequence
from rolloutd.core.weights_check import gap
from rolloutd.model.files import load_model_files
from rolloutd.model.scores import score


def measure(name: str) -> dict[str, float]:
    def load(dtype: torch.dtype = torch.float32) -> Any:
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)

    def with_noise_in_layer(place: float) -> Any:
        model = load()
        layers = next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))
        for parameter in layers[round(place * (len(layers) - 1))].parameters():
            parameter.data = parameter.data.std() * torch.randn_like(parameter)
        return model

    torch.manual_seed(0)
    ids = fixed_sequence(load_model_files(name))
    exact = score(load(), ids)
    gaps = {"bfloat16": gap(exact, score(load(torch.bfloat16), ids))}
    for label, place in ("first", 0), ("middle", 0.5), ("last", 1):
        gaps[f"noise in the {label} layer"] = gap(exact, score(with_noise_in_layer(place), ids))
    return gaps


if __name__ == "__main__":
    for model_name in sys.argv[1:]:
        print(
            model_name,
            *(f"{key} {value:.3f}" for key, value in measure(model_name).items()),
            sep=" | ",
        )
