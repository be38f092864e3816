"""A run of `rolloutd up` on a tiny model, and the facts that only a live run shows."""

import contextlib
import json
import subprocess
import sys
import urllib.error
import urllib.request

import yaml

import rolloutd
from tests.release import surface
from tests.support.cluster import free_port

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Run:
    def __init__(self, folder, model_dir):
        rows = [{"question": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(40)]
        (folder / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (folder / "rewards.py").write_text(
            "def first_id(context):\n    return int(context.rollout.response_ids[0])\n"
        )
        ports = {name: free_port() for name in ("grpc_port", "http_port")}
        self.folder, self.address = folder, f"127.0.0.1:{ports['grpc_port']}"
        self.settings = {
            "model": str(model_dir),
            "state_dir": str(folder / "state"),
            "buffer": ports,
            "inference": {"engine": "transformers", "http_port": free_port()},
            "tasks": [
                {
                    "dataset": {"path": "sums.jsonl"},
                    "sampling": {"max_tokens": 6},
                    "judge": {"name": "rewards:first_id"},
                }
            ],
        }
        (folder / "run.yaml").write_text(yaml.safe_dump(self.settings))

    def get(self, path, service="buffer"):
        url = f"http://127.0.0.1:{self.settings[service]['http_port']}{path}"
        with DIRECT.open(url, timeout=30) as reply:
            return reply.read().decode()

    def routes(self):
        yield from surface.routes(json.loads(self.get("/openapi.json")))
        unlisted = {"buffer": ("/", "/docs"), "inference": ("/healthz", "/readyz", "/metrics")}
        for service, paths in unlisted.items():
            for path in paths:
                try:
                    self.get(path, service)
                except urllib.error.HTTPError as error:
                    error.close()
                else:
                    yield f"{service}: GET {path}"

    def config(self):
        return surface.config(json.loads(self.get("/v1/config")), self.settings)

    def metrics(self):
        for service in "buffer", "inference":
            yield from surface.metrics(service, self.get("/metrics", service))


@contextlib.contextmanager
def running(folder, model_dir):
    """The run has delivered two batches, so that every metric has a value."""
    run = Run(folder, model_dir)
    with subprocess.Popen([sys.executable, "-m", "rolloutd", "up", folder / "run.yaml"]) as process:
        try:
            with rolloutd.Client(run.address, connect_timeout=100) as buffer:
                for step in 1, 2:
                    buffer.produce_batch(batch_size=1, train_step=step)
                    buffer.update_weights(model_step=step, path=model_dir)
            yield run
        finally:
            process.terminate()


FACTS = {
    "python": lambda _: surface.python(),
    "flags": lambda _: surface.flags(),
    "routes": Run.routes,
    "config": Run.config,
    "metrics": Run.metrics,
}
