"""`rolloutd plan`: which strategy, and which split of the GPUs, should be fastest."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import yaml
from msgspec.structs import replace
from typer import Option

from rolloutd.cli import output
from rolloutd.cli.admin import ADDRESS, Tls, TlsCa, connect
from rolloutd.cli.output import AsJson
from rolloutd.cli.running import ConfigFile
from rolloutd.config import Config, load_config
from rolloutd.core import limits
from rolloutd.core.group import Group
from rolloutd.errors import InvalidRequest
from rolloutd.simulator.settings import Settings

if TYPE_CHECKING:
    from rolloutd.cli.held import InCheckpoint, InRun
    from rolloutd.planner.candidates import Candidate, Job

_DEFAULT = Settings()
_GROUPS_READ = 256  # For each task.
_of_lengths = partial(Option, rich_help_panel="Lengths: give one of the first three")
_of_engine = partial(Option, rich_help_panel="One engine")


@dataclass(frozen=True)
class _Plan:
    candidates: list["Candidate"]
    best: "Candidate"
    simulated: bool = True


def plan(
    path: ConfigFile,
    gpus: Annotated[int, Option(min=1, max=100_000, help="For generating and training together.")],
    batch_size: Annotated[int, Option(min=1, max=limits.BATCH_SIZE, help="In groups.")],
    train_s: Annotated[
        float, Option(min=0, max=1e6, help="The trainer's time for a step, on all the GPUs.")
    ],
    max_staleness: Annotated[int, Option(min=0, max=100, help="The most that you accept.")] = 2,
    address: Annotated[str | None, _of_lengths(help="Of a live run.")] = None,
    checkpoint: Annotated[Path | None, _of_lengths(help="A folder.")] = None,
    median_tokens: Annotated[
        float | None, _of_lengths(min=1, max=limits.ROLLOUT_TOKENS, help="Of a response.")
    ] = None,
    prompt_sigma: Annotated[
        float, _of_lengths(min=0, max=5, help="Of log length, between prompts.")
    ] = _DEFAULT.prompt_sigma,
    rollout_sigma: Annotated[
        float, _of_lengths(min=0, max=5, help="Of log length, in a group.")
    ] = _DEFAULT.rollout_sigma,
    prompt_tokens: Annotated[int, _of_lengths(min=1, max=limits.ROLLOUT_TOKENS)] = 150,
    decode_ms: Annotated[
        float, _of_engine(min=0.01, max=1e4, help="For a token of a lone request.")
    ] = 1000 * _DEFAULT.step_s,
    slots: Annotated[
        int, _of_engine(min=1, max=512, help="Requests at once.")
    ] = _DEFAULT.max_running_requests,
    kv_cache_tokens: Annotated[
        int, _of_engine(min=1, help="Its KV cache.")
    ] = _DEFAULT.max_total_tokens,
    load_s: Annotated[float, _of_engine(min=0, max=1e6, help="To load weights.")] = _DEFAULT.load_s,
    as_json: AsJson = False,
    tls: Tls = False,
    tls_ca: TlsCa = None,
) -> None:
    """Simulate each strategy and split of the GPUs, and print the settings to use."""
    from rolloutd.cli.held import InCheckpoint, InRun
    from rolloutd.planner import candidates, lengths

    config = load_config(path)
    names = [task.name for task in config.tasks if task.has_dataset]
    _check(config, names, gpus, sources=(address, checkpoint, median_tokens))
    if median_tokens:
        given = lengths.lognormal(prompt_tokens, median_tokens, prompt_sigma, rollout_sigma)
        by_task = dict.fromkeys(names, given)
    else:
        with connect(address or ADDRESS, tls, tls_ca) as buffer:
            holder = InCheckpoint(checkpoint) if checkpoint else InRun(buffer)
            by_task = {name: lengths.as_in(_finished(holder, name)) for name in names}
    engine = replace(_DEFAULT.slowed(decode_ms / 1000 / _DEFAULT.step_s), load_s=load_s)
    engine = replace(engine, max_running_requests=slots, max_total_tokens=kv_cache_tokens)
    job = candidates.Job(config, by_task, engine, gpus, batch_size, train_s)
    with output.errors.status("simulating"):
        weighed = list(candidates.weigh(job, max_staleness))
    found = _Plan(weighed, candidates.best(weighed))
    if as_json:
        output.print_json(found)
    else:
        _print(found, job)


def _check(config: Config, names: list[str], gpus: int, sources: tuple[object, ...]) -> None:
    if sum(map(bool, sources)) != 1:
        raise InvalidRequest("give one of --address, --checkpoint and --median-tokens")
    if not names:
        raise InvalidRequest("no task has a dataset, so there is nothing to generate")
    if gpus < (size := config.inference.tensor_parallel_size):
        raise InvalidRequest(f"one engine takes {size} GPUs, its tensor_parallel_size")


def _finished(holder: "InRun | InCheckpoint", task_name: str) -> list[Group]:
    """The task's newest groups that are completed or delivered."""
    where = {"task_name": task_name, "status": {"$in": ["completed", "archived"]}}
    ids = [group.group_id for group in holder.find(where, newest=_GROUPS_READ)]
    if not (groups := [group for part in holder.read(ids) for group in part]):
        raise InvalidRequest(
            f"it holds no finished group of task {task_name} to take lengths from. Give "
            "--median-tokens instead."
        )
    return groups


def _print(found: _Plan, job: "Job") -> None:
    for name, own in job.lengths.items():
        sizes = f"prompts of {own.prompt_tokens:,} tokens, responses of {own.median_tokens:,.0f}"
        output.console.print(f"Task {name}: {sizes} at the median.")
    headings = ("strategy", "GPUs", "step", "against sync", "tokens/s", "trained on", "staleness")
    sync_s = found.candidates[0].figures.step_s
    rows = (_row(candidate, job.gpus, sync_s) for candidate in found.candidates)
    output.console.print(
        output.table(headings, rows),
        "These figures are simulated. They leave out tools, judges and filters.",
        f"Use the GPUs as {_split(found.best, job.gpus)}, with:\n",
        yaml.safe_dump({"production": found.best.production}, sort_keys=False).rstrip(),
        sep="\n",
    )


def _row(candidate: "Candidate", gpus: int, sync_s: float) -> tuple[str, ...]:
    figures = candidate.figures
    return (
        candidate.production["strategy"],
        _split(candidate, gpus),
        f"{figures.step_s:,.1f} s",
        f"{sync_s / figures.step_s:.2f}x",
        f"{figures.tokens_per_s:,.0f}",
        f"{figures.trained:.0%}",
        f"{figures.staleness:.1f}",
    )


def _split(candidate: "Candidate", gpus: int) -> str:
    if candidate.generating_gpus == gpus:
        return f"{gpus} shared"
    return f"{candidate.generating_gpus} generating + {candidate.training_gpus} training"
