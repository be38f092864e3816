"""`rolloutd demo`: a small model learns single-digit sums through the real services."""

import tempfile
from pathlib import Path

from rolloutd.client import Client
from rolloutd.client.weights.updates import for_workers
from rolloutd.demo.services import services
from rolloutd.demo.train import train
from rolloutd.errors import Conflict


def run_demo(model: str, steps: int) -> None:
    model = for_workers(model)
    print(f"Starting Redis, the buffer and an inference service for {model}")
    with (
        tempfile.TemporaryDirectory(prefix="rolloutd-demo-") as folder,
        services(model, Path(folder)) as address,
        Client(address) as buffer,
    ):
        train(buffer, model, steps, Path(folder))


def run_demo_against(address: str, model: str, steps: int, weights_dir: Path) -> None:
    """Trains against services that run the demo's config, as Compose's do by default."""
    with Client(address) as buffer:
        if (run := buffer.status().run) != "demo":
            raise Conflict(f"the demo would empty the run '{run}'; it takes only one named 'demo'")
        train(buffer, model, steps, weights_dir / "demo")
