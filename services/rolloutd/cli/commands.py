"""The commands. Each imports what it runs, so that `--help` and a bad config answer at once."""

import asyncio
import gc
import logging
from collections.abc import Callable, Coroutine
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from rolloutd.cli import admin, history
from rolloutd.cli.doctor import doctor
from rolloutd.cli.export import export
from rolloutd.cli.generate import generate
from rolloutd.cli.plan import plan
from rolloutd.cli.running import ConfigFile, run_until_signal
from rolloutd.cli.simulate import simulate
from rolloutd.cli.train import train
from rolloutd.config import Config, load_config
from rolloutd.errors import missing_extra
from rolloutd.model.files import ModelFiles, load_model_files
from rolloutd.system.aio import run_together
from rolloutd.system.memory import share_heaps_between_threads

log = logging.getLogger(__name__)

app = typer.Typer(
    help="A rollout buffer service for reinforcement learning on language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def demo(
    steps: Annotated[int, typer.Option(min=1, help="Training steps.")] = 8,
    model: Annotated[
        str, typer.Option(help="A hub name or a folder.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    address: Annotated[
        str | None, typer.Option(help="Use the demo services that run there, and start none.")
    ] = None,
    weights_dir: Annotated[
        Path, typer.Option(envvar="WEIGHTS_DIR", help="With --address: a folder that they share.")
    ] = Path("weights"),
) -> None:
    """Train a small model for a few steps, on a CPU, through the real services."""
    if find_spec("torch") is None:
        raise missing_extra("cpu", "The demo")

    from rolloutd.demo import run_demo, run_demo_against

    if address:
        run_demo_against(address, model, steps, weights_dir)
    else:
        run_demo(model, steps)


@app.command()
def up(path: ConfigFile) -> None:
    """Run Redis, the buffer and an inference service on this machine, in the foreground."""

    async def serve(config: Config) -> None:
        from rolloutd.buffer.service import open_buffer
        from rolloutd.inference.service import run_inference

        model = await _prepare(config)
        async with open_buffer(config, model) as service:
            await run_together(service.run(), run_inference(config, model, service.grpc_address))

    _run(serve, path)


@app.command()
def buffer(path: ConfigFile) -> None:
    """Run the buffer service, with an embedded Redis unless the config has a redis_url."""

    async def serve(config: Config) -> None:
        from rolloutd.buffer.service import open_buffer

        async with open_buffer(config, await _prepare(config)) as service:
            await service.run()

    share_heaps_between_threads()
    _run(serve, path)


@app.command()
def inference(path: ConfigFile) -> None:
    """Run an inference service. Start one on each GPU node."""

    async def serve(config: Config) -> None:
        from rolloutd.inference.service import run_inference

        await run_inference(config, await _prepare(config), config.inference_target)

    _run(serve, path)


@app.command()
def check(
    path: ConfigFile,
    show: Annotated[int, typer.Option(min=0, help="Prompts to show for each task.")] = 2,
    rows: Annotated[
        int | None, typer.Option(min=1, help="Check only so many of each task.")
    ] = None,
    sandboxes: Annotated[
        str, typer.Option(metavar="N|all", help="Rows of each task whose sandbox is tried.")
    ] = "3",
) -> None:
    """Check the config, the code that it names and every row, and show the first prompts."""
    if sandboxes != "all" and not sandboxes.isdecimal():
        raise typer.BadParameter("give a number, or all", param_hint="--sandboxes")
    config = load_config(path)

    from rolloutd.cli.check import check_all

    check_all(config, show, rows, None if sandboxes == "all" else int(sandboxes))


app.command()(train)
app.command()(doctor)
app.command()(generate)
app.command()(plan)
# The simulator's --lora-target-modules takes several words.
app.command(context_settings={"allow_extra_args": True})(simulate)
for command in admin.status, admin.groups, admin.save, admin.resume, admin.inspect, export:
    app.command(rich_help_panel="Looking at a run")(command)
for reader in history.search, history.rescore, history.compare, history.dashboard:
    app.command(rich_help_panel="Looking at its history")(reader)


def _run(serve: Callable[[Config], Coroutine[Any, Any, None]], path: Path) -> None:
    config = load_config(path)
    run_until_signal(serve(config), config.log_format)


async def _prepare(config: Config) -> ModelFiles:
    for warning in config.warnings():
        log.warning("%s", warning)
    model = await asyncio.to_thread(load_model_files, config.model, config.trust_remote_code)
    gc.freeze()  # Otherwise each full collection would stall the service to visit all its imports.
    return model
