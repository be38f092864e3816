"""Real servers on the CPU, with the tiny model. Tests share them, as each is slow to start."""

import time
from pathlib import Path

import pytest

from rolloutd.inference.engines.base import EngineError
from rolloutd.inference.engines.selection import select_engines
from tests.support import long_agents, real_sglang
from tests.support.cluster import ADMIN_KEY, Cluster, task
from tests.support.loop import until

SGLANG = pytest.param("sglang", marks=pytest.mark.sglang)
VLLM = pytest.param("vllm", marks=pytest.mark.vllm)
TRANSFORMERS = pytest.param("transformers", marks=pytest.mark.slow)

API_KEY = "api-key"
START_TIMEOUT_S = real_sglang.START_TIMEOUT_S
CACHE_BLOCK = {"sglang": 1, "vllm": 32}  # The tokens that a server caches together.
MASKED = {"keep_mask": True, "top_p": 0.9, "top_k": 20}

_SERVE_VLLM = str(Path(__file__).parents[2] / "scripts" / "vllm-cpu" / "serve.sh")
_MEMORY = {
    "sglang": ["--max-total-tokens", long_agents.MEMORY_TOKENS],
    "vllm": ["--kv-cache-memory-bytes", long_agents.MEMORY_TOKENS * 1024],  # For the tiny model.
}


def launching(kind, *flags):
    """The settings under `inference` that launch one."""
    if kind == "transformers":
        return {"engine": kind}
    command = real_sglang.SERVE if kind == "sglang" else _SERVE_VLLM
    return {"engine": kind, f"{kind}_command": [command], f"{kind}_args": list(flags)}


class Servers:
    """Each kind has two, launched as a service would: one plain, one for adapters and masks."""

    def __init__(self, loop, folders, model_dir, model):
        self._loop, self._folders, self._model = loop, folders, (model_dir, model)
        self._engines, self._running = {}, []

    def settings(self, kind, *, lora=False):
        """The settings under `inference` that use one. It holds whatever weights it last got."""
        if kind == "transformers":
            return launching(kind) | {"lora": lora}
        urls = [self.engine(kind, lora=lora)._url]
        return {"urls": urls, "lora": lora, "api_key": API_KEY, "startup_timeout_s": 120}

    def engine(self, kind, *, lora=False):
        for each in False, True:
            if (kind, each) not in self._engines:
                self._engines[kind, each] = self._launch(kind, each)
        engine = self._engines[kind, lora]

        def is_up():
            for server in self._running:
                assert not server.task.done(), server.task.exception()
            try:
                return self._loop.run(engine.probe())
            except EngineError:
                time.sleep(0.5)

        until(is_up, START_TIMEOUT_S)
        return engine

    def _launch(self, kind, lora):
        run = Cluster(self._loop, self._folders.mktemp(kind), None, *self._model)
        flags = _MEMORY[kind] + ["--api-key", API_KEY] * (kind == "sglang")
        keys = {"api_key": API_KEY, "admin_api_key": ADMIN_KEY}
        run.configure(task(sampling=MASKED if lora else {}), inference=launching(kind, *flags))
        [engine] = select_engines(run.config(inference=keys | {"lora": lora}), run.model)
        run.client.close()
        self._running.append(self._loop.start(engine.run()))
        return engine

    def close(self):
        for server in self._running:
            server.stop()
