"""The real SGLang on the CPU, as `make test-sglang` installs it."""

import functools
from pathlib import Path

from huggingface_hub import snapshot_download

SERVE = str(Path(__file__).parents[2] / "scripts" / "sglang-cpu" / "serve.sh")
START_TIMEOUT_S = 400


@functools.cache
def small_model(size="135M"):
    """As a folder: given a hub name, SGLang keeps looking for optional files."""
    patterns = ["*.json", "*.txt", "model*.safetensors"]
    return Path(
        snapshot_download(f"HuggingFaceTB/SmolLM2-{size}-Instruct", allow_patterns=patterns)
    )
