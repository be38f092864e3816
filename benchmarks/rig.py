"""The real services and a real Redis, as processes, in front of simulated SGLang servers."""

import json
import random
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from tokenizers import Tokenizer, models

import rolloutd
from rolloutd.processes.child import tethered

ENGINES = 4
GROUP_SIZE = 8
MAX_TOKENS = 16_000

_VOCAB_SIZE = 49_152  # The simulator's own, when it is given no model.
_START_TIMEOUT_S = 120
_REAL_TIME_S = 1.0  # Long enough for a step's requests to be sent.


@dataclass(frozen=True)
class Workload:
    name: str
    batch_size: int
    prompt_tokens: int
    median_tokens: int
    prompt_sigma: float
    rollout_sigma: float


@dataclass(frozen=True)
class Rig:
    buffer: rolloutd.Client
    folder: Path
    urls: Sequence[str]

    def checkpoint(self, step: int) -> Path:
        path = self.folder / f"step-{step}"
        path.mkdir()
        (path / "model.safetensors").touch()
        return path

    def engine_stats(self, query: str = "") -> list[dict[str, Any]]:
        stats = []
        for url in self.urls:
            with urllib.request.urlopen(f"{url}/simulator/stats?{query}", timeout=30) as reply:
                stats.append(json.load(reply))
        return stats


@contextmanager
def open_rig(
    folder: Path, workload: Workload, production: Mapping[str, Any], seed: int, speedup: float
) -> Iterator[Rig]:
    grpc_port, *ports = free_ports(1 + ENGINES)
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    task = {
        "dataset": {"path": str(_write_prompts(folder, workload, seed)), "seed": seed},
        "group_size": GROUP_SIZE,
        "sampling": {"max_tokens": MAX_TOKENS},
        "judge": "none",
    }
    config = {
        "model": str(write_model(folder)),
        "buffer": {"grpc_port": grpc_port, "http_port": 0},
        "inference": {"urls": urls, "admin_api_key": "key", "startup_timeout_s": _START_TIMEOUT_S},
        "production": dict(production),
        "tasks": [task],
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(config))
    simulate = (
        f"simulate --admin-api-key key --speedup {speedup} --real-time-s {_REAL_TIME_S}"
        f" --incremental-streaming-output --median-tokens {workload.median_tokens}"
        f" --prompt-sigma {workload.prompt_sigma} --rollout-sigma {workload.rollout_sigma}"
    )
    commands = [f"{simulate} --port {port}" for port in ports]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("wb"))
        for command in [*commands, "buffer run.yaml", "inference run.yaml"]:
            words = tethered([sys.executable, "-m", "rolloutd", *command.split()], grace_s=10)
            stack.enter_context(
                subprocess.Popen(words, cwd=folder, stdin=subprocess.PIPE, stdout=log, stderr=log)
            )
        buffer = stack.enter_context(rolloutd.Client(f"127.0.0.1:{grpc_port}", progress=False))
        deadline = time.monotonic() + _START_TIMEOUT_S
        while sum(worker.state == "ready" for worker in buffer.status().workers) < ENGINES:
            if time.monotonic() > deadline:
                raise TimeoutError(f"the workers did not start:\n{(folder / 'log').read_text()}")
            time.sleep(0.2)
        buffer.start(fresh=True)
        yield Rig(buffer, folder, urls)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in held]


def _write_prompts(folder: Path, workload: Workload, seed: int) -> Path:
    draw, path = random.Random(seed), folder / "prompts.jsonl"
    with path.open("w") as file:
        for _ in range(64 * workload.batch_size):
            prompt = draw.choices(range(3, _VOCAB_SIZE // 2), k=workload.prompt_tokens)
            print(json.dumps({"prompt": prompt}), file=file)
    return path


def write_model(folder: Path) -> Path:
    """A tokenizer and a config: all that the services read of a model."""
    path = folder / "model"
    path.mkdir()
    vocabulary = {f"w{index}": index for index in range(_VOCAB_SIZE)}
    Tokenizer(models.WordLevel(vocabulary, unk_token="w0")).save(str(path / "tokenizer.json"))
    (path / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    (path / "config.json").write_text(json.dumps({"vocab_size": _VOCAB_SIZE, "eos_token_id": 2}))
    (path / "model.safetensors").touch()
    return path
