"""`rolloutd demo`: a small model learns single-digit sums through the real services."""

import os
import tempfile
from pathlib import Path

from rolloutd.client import Client
from rolloutd.client.weights.updates import for_workers
from rolloutd.config import load_config
from rolloutd.config.train import Train
from rolloutd.errors import Conflict
from rolloutd.trainer.loop import train
from rolloutd.trainer.ranks import join_ranks
from rolloutd.trainer.services import services

_CONFIG = Path(__file__).with_name("run.yaml")


def run_demo(model: str, steps: int) -> None:
    model = for_workers(model)
    print(f"Starting Redis, the buffer and an inference service for {model}")
    with tempfile.TemporaryDirectory(prefix="rolloutd-demo-") as name:
        folder = Path(name)
        env = {key: value for key, value in os.environ.items() if not key.startswith("ROLLOUTD_")}
        env |= {  # Free ports and a new state folder keep other runs out of harm.
            "ROLLOUTD_MODEL": model,
            "ROLLOUTD_STATE_DIR": str(folder / "state"),
            "ROLLOUTD_BUFFER__GRPC_PORT": "0",
            "ROLLOUTD_BUFFER__HTTP_PORT": "0",
        }
        with services(_CONFIG, env, folder / "services.log") as up, Client(up.address) as buffer:
            _train(buffer, model, steps, folder)


def run_demo_against(address: str, model: str, steps: int, weights_dir: Path) -> None:
    """Trains against services that run the demo's config, as Compose's do by default."""
    folder = (weights_dir / "demo").absolute()
    with Client(address) as buffer:
        run = buffer.status()
        if run.run != "demo":
            raise Conflict(f"the demo would rewind the run '{run.run}', which is not named 'demo'")
        if run.model_step and not any(Path(path).parent == folder for path in run.weights_paths):
            raise Conflict(
                f"the demo would rewind a run that another trainer has taken to step "
                f"{run.model_step}. To allow that, first empty the run with POST /v1/reset."
            )
        _train(buffer, for_workers(model), steps, folder.parent)


def _train(buffer: Client, model: str, steps: int, weights_dir: Path) -> None:
    config = load_config(_CONFIG, {"ROLLOUTD_MODEL": model})
    buffer.start()
    with tempfile.TemporaryDirectory() as out, join_ranks(alone=True) as ranks:
        settings = Train(
            out=Path(out),
            weights_dir=weights_dir,
            steps=steps,
            batch_size=4,
            learning_rate=1e-5,
            micro_batch_tokens=1_024,
            save_every=None,
        )
        train(config, settings, buffer, ranks)
