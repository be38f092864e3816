"""`rolloutd demo`: a small model learns single-digit sums through the real services."""

import tempfile
from pathlib import Path

from rolloutd.client import Client
from rolloutd.demo.services import services
from rolloutd.demo.train import train


def run_demo(model: str, steps: int) -> None:
    model = str(Path(model).absolute()) if Path(model).exists() else model
    print(f"Starting Redis, the buffer and an inference service for {model}")
    with (
        tempfile.TemporaryDirectory(prefix="rolloutd-demo-") as folder,
        services(model, Path(folder)) as address,
        Client(address) as buffer,
    ):
        train(buffer, model, steps, Path(folder))
