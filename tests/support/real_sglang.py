"""The real SGLang on the CPU, as `make test-sglang` installs it."""

import contextlib
import functools
import subprocess
from pathlib import Path

from huggingface_hub import snapshot_download

from rolloutd.system.child import tethered
from tests.support.cluster import ADMIN_KEY, free_port

SERVE = str(Path(__file__).parents[2] / "scripts" / "sglang-cpu" / "serve.sh")
START_TIMEOUT_S = 400


@functools.cache
def small_model(size="135M"):
    """As a folder: given a hub name, SGLang keeps looking for optional files."""
    patterns = ["*.json", "*.txt", "model*.safetensors"]
    return Path(
        snapshot_download(f"HuggingFaceTB/SmolLM2-{size}-Instruct", allow_patterns=patterns)
    )


@contextlib.contextmanager
def serving(log):
    """Gives the URL of a server to attach to, which is still starting."""
    port = free_port()
    command = [SERVE, "--model-path", str(small_model()), "--port", str(port)]
    command += ["--admin-api-key", ADMIN_KEY, "--incremental-streaming-output"]
    with log.open("wb") as output:
        options = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
        with subprocess.Popen(tethered(command, grace_s=2), **options):
            yield f"http://127.0.0.1:{port}"
