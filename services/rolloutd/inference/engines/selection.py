"""Chooses the engines for this machine."""

import os
import shutil
import socket
import subprocess
from importlib.util import find_spec

from rolloutd.config import Config
from rolloutd.errors import SetupError, brief, missing_extra
from rolloutd.inference.engines.base import Engine
from rolloutd.inference.engines.sglang_attach import AttachedSGLang
from rolloutd.inference.engines.sglang_launch import LaunchedSGLang
from rolloutd.model_files import ModelFiles


def select_engines(config: Config, model: ModelFiles) -> list[Engine]:
    """One engine for each worker. This blocks, since it may import torch."""
    settings = config.inference
    if settings.urls:
        return [AttachedSGLang(url, settings) for url in settings.urls]
    has_sglang = bool(settings.sglang_command or find_spec("sglang"))
    if settings.engine == "sglang" and not has_sglang:
        raise missing_extra("sglang", "Launching SGLang")
    if has_sglang and settings.engine != "transformers":
        gpus = visible_gpus()
        if gpus or settings.engine == "sglang":
            return [LaunchedSGLang(config, g) for g in _split(gpus, settings.tensor_parallel_size)]
    return [_transformers_engine(config, model)]


def visible_gpus() -> list[str]:
    """NVIDIA devices, named as CUDA_VISIBLE_DEVICES takes them."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in chosen.replace(" ", "").split(",") if name not in ("", "-1")]
    if shutil.which("nvidia-smi") is None:
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=60).split()
    except (subprocess.SubprocessError, OSError) as error:
        raise SetupError(
            f"cannot list the GPUs ({brief(error)}). Set CUDA_VISIBLE_DEVICES to name them."
        ) from None


def _split(gpus: list[str], size: int) -> list[list[str]]:
    if len(gpus) % size:
        raise SetupError(
            f"inference.tensor_parallel_size {size} does not divide the {len(gpus)} visible GPUs. "
            "Set CUDA_VISIBLE_DEVICES to choose some."
        )
    # With no NVIDIA GPU, one server uses whatever device its flags name.
    return [gpus[start : start + size] for start in range(0, len(gpus), size)] or [[]]


def _transformers_engine(config: Config, model: ModelFiles) -> Engine:
    if find_spec("torch") is None:
        raise missing_extra("cpu", "The transformers engine")
    if any(task.return_routed_experts for task in config.all_tasks):
        raise SetupError("return_routed_experts needs the sglang engine")

    from rolloutd.inference.engines.transformers import Transformers

    return Transformers(f"{socket.gethostname()}/transformers-{os.getpid()}", model, config.model)
