"""Finds this machine's GPUs, NVIDIA's or AMD's, without importing torch."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence

from rolloutd.errors import SetupError, brief

_CHOICES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")  # ROCm reads both, and the first wins.


def visible_gpus() -> list[str]:
    """Named as CUDA_VISIBLE_DEVICES takes them."""
    for variable in _CHOICES:
        if (chosen := os.environ.get(variable)) is not None:
            return [name for name in chosen.replace(" ", "").split(",") if name not in ("", "-1")]
    if shutil.which("nvidia-smi"):
        return _output_of("nvidia-smi", "--query-gpu=index", "--format=csv,noheader").split()
    if shutil.which("rocminfo"):
        found = re.findall(r"Device Type:\s+GPU", _output_of("rocminfo"))
        return [str(index) for index in range(len(found))]
    return []


def split_gpus(gpus: list[str], least: int, needed: int, flags_key: str) -> list[list[str]]:
    """Each server's GPUs: `least` of them, or more if the flags under this key need more."""
    if len(gpus) in (0, least):
        return [gpus]
    size = max(least, needed)
    if len(gpus) % size == 0:
        return [gpus[start : start + size] for start in range(0, len(gpus), size)]
    need = f"inference.tensor_parallel_size {size}"
    if size != least:
        need = f"a server's size, {size} GPUs with the stages and replicas of {flags_key},"
    raise SetupError(
        f"{need} does not divide the {len(gpus)} visible GPUs. Set CUDA_VISIBLE_DEVICES to "
        "choose some."
    )


def showing_only(gpus: Sequence[str]) -> dict[str, str]:
    """The variables for a child process. Without GPUs, it uses whatever device its flags name."""
    in_use = [name for name in _CHOICES if name in os.environ or name.startswith("CUDA")]
    return dict.fromkeys(in_use, ",".join(gpus)) if gpus else {}


def _output_of(*command: str) -> str:
    try:
        return subprocess.check_output(command, text=True, timeout=60)
    except (subprocess.SubprocessError, OSError) as error:
        raise SetupError(
            f"cannot list the GPUs ({brief(error)}). Set CUDA_VISIBLE_DEVICES to name them."
        ) from None
