"""Chooses the engines for this machine. Nothing else outside their packages knows which exist."""

import os
import socket
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, cast

import aiohttp

from rolloutd.config import Config
from rolloutd.config.teacher import Teacher
from rolloutd.errors import SetupError, missing_extra
from rolloutd.inference.engines.base import Engine, Scorer, ServerInfo, Unreachable
from rolloutd.inference.engines.gpus import visible_gpus
from rolloutd.inference.engines.sglang import launch as sglang
from rolloutd.inference.engines.sglang.attach import AttachedSGLang
from rolloutd.inference.engines.sglang.scorer import SGLangScorer
from rolloutd.inference.engines.vllm import launch as vllm
from rolloutd.inference.engines.vllm.attach import AttachedVLLM, answers_at
from rolloutd.inference.engines.vllm.scorer import VLLMScorer
from rolloutd.inference.engines.vllm.settings import Needs
from rolloutd.model.files import ModelFiles
from rolloutd.system.aio import run_side_by_side

ENGINES = ("sglang", "vllm", "transformers")  # Each is also the name of its Python package.


class _EitherEngine:
    """Stands for the engine that suits a server, from when that first answers, however late."""

    def __init__(self, url: str, config: Config, model: ModelFiles) -> None:
        self._place, self._is_known = (url, config.inference.api_key), False
        self._both = AttachedSGLang(url, config), AttachedVLLM(url, config, model)
        self._chosen: Engine = self._both[0]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._chosen, name)

    async def run(self) -> None:
        await run_side_by_side(engine.run() for engine in self._both)

    async def probe(self) -> ServerInfo:
        if not self._is_known:
            self._chosen, self._is_known = self._both[await answers_at(*self._place)], True
        return await self._chosen.probe()


async def scorer_at(url: str, settings: Teacher, session: aiohttp.ClientSession) -> Scorer:
    """The one that suits the server that answers there now."""
    with suppress(Unreachable):  # The scorer's first call fails too, in a teacher's words.
        if await answers_at(url, settings.api_key):
            return VLLMScorer(url, settings, session)
    return SGLangScorer(url, settings, session)


def sampling_fault(config: Config, model: ModelFiles) -> str:
    """Why the engine that the config names could not sample some task exactly, or nothing."""
    return Needs(config, model.vision.media_ids).fault if config.inference.engine == "vllm" else ""


def select_engines(config: Config, model: ModelFiles) -> list[Engine]:
    """One engine for each worker. This blocks, since it may import torch."""
    engines = _choose(config, model)
    limit = engines[0].max_stop_strings
    for task in config.all_tasks:
        if limit is not None and len(task.sampling.stop) > limit:
            raise SetupError(
                f"task {task.name}: sampling.stop has {len(task.sampling.stop)} strings, and the "
                f"engine takes at most {limit}"
            )
    return engines


def _choose(config: Config, model: ModelFiles) -> list[Engine]:
    settings, kind = config.inference, str(config.inference.engine)
    if settings.urls:
        return [cast(Engine, _EitherEngine(url, config, model)) for url in settings.urls]
    commands = {"sglang": settings.sglang_command, "vllm": settings.vllm_command}
    at_hand = [name for name, command in commands.items() if command]
    at_hand += [name for name in commands if find_spec(name)]
    if kind in commands and kind not in at_hand:
        raise missing_extra(kind, f"inference.engine: {kind}")
    gpus = visible_gpus() if at_hand and kind != "transformers" else []
    if kind == "auto" and gpus:
        kind = at_hand[0]
    if kind == "sglang":
        return sglang.launch(config, gpus)
    if kind == "vllm":
        return vllm.launch(config, model, gpus)
    return [_transformers_engine(config, model)]


def _transformers_engine(config: Config, model: ModelFiles) -> Engine:
    if find_spec("torch") is None:
        raise missing_extra("cpu", "The transformers engine")
    if any(task.return_routed_experts for task in config.all_tasks):
        raise SetupError("return_routed_experts needs the sglang or the vllm engine")

    from rolloutd.inference.engines.transformers.engine import Transformers

    return Transformers(f"{socket.gethostname()}/transformers-{os.getpid()}", model, config.model)
