"""`rolloutd train`. Its first process starts the others, unless torchrun has started them all."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from rolloutd.cli.admin import Tls
from rolloutd.cli.running import ConfigFile
from rolloutd.client import Client
from rolloutd.config import load_config
from rolloutd.errors import SetupError, missing_extra


def train(
    path: ConfigFile,
    address: Annotated[
        str | None, typer.Option(help="Join the buffer that runs there, and start no services.")
    ] = None,
    tls: Tls = False,
    meet: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Train the config's model, from the newest checkpoint if there is one."""
    config = load_config(path)
    if (settings := config.train) is None:
        raise SetupError(
            f"{path} needs a section such as train: {{out: runs/a, steps: 100, batch_size: 64}}"
        )
    for package in "torch", *settings.log, *["peft"] * bool(settings.lora):
        if find_spec(package) is None:
            raise missing_extra("train", f"Training with {package}")
    if not (meet or "TORCHELASTIC_RUN_ID" in os.environ):
        from rolloutd.trainer.launch import launch

        launch(path, config, settings, address, tls)
        print(f"The trained model is in {settings.out / 'final'}")
        return
    if not address:
        raise SetupError("under torchrun, start the services yourself and give --address")

    from rolloutd.trainer import loop
    from rolloutd.trainer.ranks import join_ranks

    token = config.token.get_secret_value() if config.token else None
    trust = (config.tls.ca or True) if config.tls else tls
    with join_ranks(meet) as ranks, Client(address, token, tls=trust, progress=False) as buffer:
        loop.train(config, settings, buffer, ranks)
