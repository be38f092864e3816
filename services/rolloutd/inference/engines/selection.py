"""Chooses the engines for this machine."""

import os
import socket
from importlib.util import find_spec

from rolloutd.config import Config
from rolloutd.errors import SetupError, missing_extra
from rolloutd.inference.engines.base import Engine
from rolloutd.inference.engines.gpus import visible_gpus
from rolloutd.inference.engines.sglang.attach import AttachedSGLang
from rolloutd.inference.engines.sglang.flags import Layout, read_layout
from rolloutd.inference.engines.sglang.launch import LaunchedSGLang
from rolloutd.model.files import ModelFiles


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
            layout = read_layout(settings)
            return [LaunchedSGLang(config, layout, own) for own in _split(gpus, layout)]
    return [_transformers_engine(config, model)]


def _split(gpus: list[str], layout: Layout) -> list[list[str]]:
    size = layout.gpus
    if len(gpus) % size:
        need = f"inference.tensor_parallel_size {size}"
        if size != layout.tp_size:
            need = f"a server's size, {size} GPUs with the stages and replicas of sglang_args,"
        raise SetupError(
            f"{need} does not divide the {len(gpus)} visible GPUs. Set CUDA_VISIBLE_DEVICES to "
            "choose some."
        )
    if layout.names_nccl_port and len(gpus) > size:
        raise SetupError("several servers cannot share one --nccl-port; take it out of sglang_args")
    return [gpus[start : start + size] for start in range(0, len(gpus), size)] or [[]]


def _transformers_engine(config: Config, model: ModelFiles) -> Engine:
    if find_spec("torch") is None:
        raise missing_extra("cpu", "The transformers engine")
    if any(task.return_routed_experts for task in config.all_tasks):
        raise SetupError("return_routed_experts needs the sglang engine")

    from rolloutd.inference.engines.transformers.engine import Transformers

    return Transformers(f"{socket.gethostname()}/transformers-{os.getpid()}", model, config.model)
