"""The real services and a real Redis, as processes, in front of simulated SGLang servers."""

import asyncio
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

import rolloutd
from benchmarks.report import timed
from rolloutd.buffer.store.embedded import server_program
from rolloutd.system.child import tethered

VOCAB_SIZE, EXPERTS_PER_TOKEN = 49_152, 2  # The simulator's own, when it is given no model.
ADMIN_KEY = "key"

_START_TIMEOUT_S = 180
_TEMPLATE = (
    "{% for m in messages %}{{ 'w3' if m.role == 'user' else 'w4' }} {{ m.content }} w2 "
    "{% endfor %}{% if add_generation_prompt %}w4{% endif %}"
)
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Layout:
    production: Mapping[str, Any]
    task: Mapping[str, Any] = field(default_factory=dict)
    # In place of `task`. Each may have `prompt_tokens` of its own.
    tasks: Sequence[Mapping[str, Any]] = ()
    inference: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)  # To put beside the config.
    prompt_tokens: int = 0  # 0 for a task that has no dataset.
    as_text: bool = False  # The prompts need the chat template and the tokenizer.
    prompts: int = 8_192
    seed: int = 1
    engines: int = 0
    services: int = 1  # They divide the engines.
    replicas: int = 0  # Buffers beside the leading one.
    simulator: str = ""  # Its flags.
    redis: str = "--appendfsync always"
    history: Mapping[str, Any] | None = (
        None  # Its writer would count as the buffer. See `history.py`.
    )


@dataclass(frozen=True)
class Watched:
    seconds: float
    before: int  # The buffer's resident bytes.
    peak: int
    status_s: float  # The slowest status call meanwhile.


class Rig:
    def __init__(self, layout: Layout, stack: ExitStack) -> None:
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rolloutd-")))
        self._stack, self._log = stack, stack.enter_context((self.folder / "log").open("wb"))
        self._tethers: dict[str, list[int]] = {}
        self.redis_port, grpc_port, self._http_port, *ports = free_ports(3 + layout.engines)
        self.address = f"127.0.0.1:{grpc_port}"
        self.urls = [f"http://127.0.0.1:{port}" for port in ports]

        options = f"--bind 127.0.0.1 --port {self.redis_port} --appendonly yes {layout.redis}"
        self.launch("redis", asyncio.run(server_program()), *options.split(), "--save", "")
        for port in ports:
            flags = f"--admin-api-key {ADMIN_KEY} --incremental-streaming-output --port {port}"
            simulate = f"-P -m rolloutd simulate {flags} {layout.simulator}"
            self.launch("simulate", sys.executable, *simulate.split())
        for name, text in layout.files.items():
            (self.folder / name).write_text(text)
        config = self._config(layout, grpc_port)
        self._rolloutd("buffer", self._write("buffer", config))
        for number in range(layout.services if ports else 0):
            config["inference"]["urls"] = self.urls[number :: layout.services]
            self._rolloutd("inference", self._write(f"inference-{number}", config))

        self.until(lambda: is_listening(grpc_port))
        self.buffer = stack.enter_context(rolloutd.Client(self.address, progress=False))
        self.addresses = [self.address]
        for number in range(layout.replicas):
            self.buffer.status()  # The first buffer leads by now.
            (port,) = free_ports(1)
            own = config | {"buffer": {"grpc_port": port, "http_port": 0}}
            name = self._write(f"replica-{number}", own)
            self.launch("replica", sys.executable, "-m", "rolloutd", "buffer", name)
            self.until(partial(is_listening, port))
            self.addresses.append(f"127.0.0.1:{port}")
        self.until(
            lambda: sum(w.state == "ready" for w in self.buffer.status().workers) == len(ports)
        )

    def launch(self, name: str, *command: str) -> None:
        words, log = tethered(command, grace_s=10), self._log
        process = subprocess.Popen(
            words, cwd=self.folder, stdin=subprocess.PIPE, stdout=log, stderr=log
        )
        self._tethers.setdefault(name, []).append(self._stack.enter_context(process).pid)

    def processes(self, name: str) -> list[psutil.Process]:
        """Those of "redis", "buffer" or "inference", each followed by its children."""
        return [
            p for pid in self._tethers[name] for p in psutil.Process(pid).children(recursive=True)
        ]

    def each(self, name: str) -> list[psutil.Process]:
        """Without their children."""
        return [psutil.Process(pid).children()[0] for pid in self._tethers[name]]

    def cpu_s(self, name: str) -> float:
        return sum(sum(process.cpu_times()[:4]) for process in self.processes(name))

    def memory(self, name: str) -> int:
        """Resident bytes, without those of mapped files, which the kernel takes back at will."""
        return sum(m.rss - m.shared for m in map(psutil.Process.memory_info, self.processes(name)))

    def watch(self, call: Callable[[], object]) -> Watched:
        before, peak, status_s = self.memory("buffer"), 0, 0.0
        with ThreadPoolExecutor(1) as pool:
            seconds = pool.submit(timed, call)
            while not seconds.done():
                status_s = max(status_s, timed(self.buffer.status))
                peak = max(peak, self.memory("buffer"))
                time.sleep(0.02)
        return Watched(seconds.result(), before, peak, status_s)

    def restart_inference(self) -> None:
        """Replaces the only inference service."""
        service = self.processes("inference")[0]
        service.terminate()
        service.wait(_START_TIMEOUT_S)
        self._tethers["inference"].clear()
        self._rolloutd("inference", "inference-0.yaml")

    def set_faults(self, **faults: object) -> None:
        for url in self.urls:
            body = json.dumps(faults).encode()
            key = {"Authorization": f"Bearer {ADMIN_KEY}"}
            request = urllib.request.Request(f"{url}/simulator/faults", body, key, method="PUT")
            _DIRECT.open(request, timeout=30).close()

    def until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError(f"the rig is stuck:\n{(self.folder / 'log').read_text()}")
            time.sleep(0.1)

    def weights(self, step: int) -> Path:
        path = self.folder / f"step-{step}"
        path.mkdir()
        (path / "model.safetensors").touch()
        return path

    def engine_stats(self, query: str = "") -> list[dict[str, Any]]:
        stats = []
        for url in self.urls:
            with _DIRECT.open(f"{url}/simulator/stats?{query}", timeout=30) as reply:
                stats.append(json.load(reply))
        return stats

    def generated_tokens(self) -> int:
        return sum(engine["generated_tokens"] for engine in self.engine_stats())

    def counter(self, name: str) -> float:
        """One of the buffer's metrics, summed over the tasks."""
        with _DIRECT.open(f"http://127.0.0.1:{self._http_port}/metrics", timeout=30) as reply:
            families = text_string_to_metric_families(reply.read().decode())
        family = next(family for family in families if family.name == f"rolloutd_{name}")
        return sum(sample.value for sample in family.samples)

    def _rolloutd(self, command: str, *words: str) -> None:
        self.launch(command, sys.executable, "-m", "rolloutd", command, *words)

    def _write(self, name: str, config: Mapping[str, Any]) -> str:
        (path := self.folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
        return path.name

    def _task(self, layout: Layout, own: Mapping[str, Any]) -> dict[str, Any]:
        task = {"name": "bench", **own}
        if tokens := task.pop("prompt_tokens", layout.prompt_tokens):
            path = self.folder / f"{task['name']}.jsonl"
            _write_prompts(path, layout, tokens)
            return {"dataset": {"path": str(path), "seed": layout.seed}, "judge": "none"} | task
        return task

    def _config(self, layout: Layout, grpc_port: int) -> dict[str, Any]:
        patience = {"admin_api_key": ADMIN_KEY, "startup_timeout_s": _START_TIMEOUT_S}
        return {
            "model": str(write_model(self.folder)),
            "redis_url": f"redis://127.0.0.1:{self.redis_port}",
            "buffer": {"grpc_port": grpc_port, "http_port": self._http_port},
            "inference": {**patience, **layout.inference},
            "production": dict(layout.production),
            "history": layout.history and dict(layout.history),
            "tasks": [self._task(layout, task) for task in layout.tasks or [layout.task]],
        }


@contextmanager
def open_rig(layout: Layout) -> Iterator[Rig]:
    with ExitStack() as stack:
        yield Rig(layout, stack)


def free_ports(count: int) -> Sequence[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in held]


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _write_prompts(path: Path, layout: Layout, tokens: int) -> None:
    draw = random.Random(layout.seed)
    with path.open("w") as file:
        for _ in range(layout.prompts):
            prompt = draw.choices(range(3, VOCAB_SIZE // 2), k=tokens)
            text = " ".join(f"w{token}" for token in prompt) if layout.as_text else None
            print(json.dumps({"prompt": text or prompt}), file=file)


def write_model(folder: Path) -> Path:
    """A tokenizer and a config: all that the services read of a model."""
    path = folder / "model"
    path.mkdir()
    vocabulary = {f"w{index}": index for index in range(VOCAB_SIZE)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([AddedToken("w2", single_word=True)])  # As any end token is.
    tokenizer.save(str(path / "tokenizer.json"))
    (path / "chat_template.jinja").write_text(_TEMPLATE)
    (path / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    config = {"vocab_size": VOCAB_SIZE, "eos_token_id": 2, "num_experts_per_tok": EXPERTS_PER_TOKEN}
    (path / "config.json").write_text(json.dumps(config))
    (path / "model.safetensors").touch()
    return path
