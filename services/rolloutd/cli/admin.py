"""The commands that look at a run, save it and resume it. The token is ROLLOUTD_TOKEN."""

import contextlib
import time
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from rich.console import Group
from rich.live import Live
from rich.text import Text

from rolloutd.cli import output
from rolloutd.cli.output import AsJson, Limit, Where
from rolloutd.client import Client
from rolloutd.client.progress import printable
from rolloutd.core.results import Checkpoint, QueryResult, RunStatus, TaskStatus, WorkerStatus
from rolloutd.errors import InvalidRequest

ADDRESS = "127.0.0.1:50051"
Address = Annotated[str, typer.Option(help="The buffer's gRPC address, or several with commas.")]
Tls = Annotated[bool, typer.Option("--tls", help="Connect with TLS.")]
TlsCa = Annotated[Path | None, typer.Option(help="Connect with TLS, and trust this PEM file.")]
Name = Annotated[str, typer.Argument(help="The checkpoint's name.")]

_CONNECT_TIMEOUT_S = 3


def connect(address: str, tls: bool, tls_ca: Path | None) -> Client:
    return Client(address, tls=tls_ca or tls, connect_timeout=_CONNECT_TIMEOUT_S)


def read_where(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidRequest(f"--where is not JSON: {error}") from None


def status(
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second.")] = False,
    as_json: AsJson = False,
    address: Address = ADDRESS,
    tls: Tls = False,
    tls_ca: TlsCa = None,
) -> None:
    """Show where a run stands, and what its next batch waits for."""
    with connect(address, tls, tls_ca) as buffer, contextlib.ExitStack() as stack:
        redraws = watch and not as_json and output.console.is_terminal
        show = (
            stack.enter_context(Live(console=output.console)).update
            if redraws
            else output.console.print
        )
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                if as_json:
                    output.print_json(buffer.status())
                else:
                    show(_render(buffer.status()))
                if not watch:
                    return
                time.sleep(1)


def groups(
    where: Where = "{}",
    limit: Limit = 50,
    offset: Annotated[int, typer.Option(min=0, max=2**31, help="Matches to pass over.")] = 0,
    as_json: AsJson = False,
    address: Address = ADDRESS,
    tls: Tls = False,
    tls_ca: TlsCa = None,
) -> None:
    """List the groups of a run."""
    with connect(address, tls, tls_ca) as buffer:
        found = buffer.query(read_where(where), limit=limit, offset=offset)
    output.print_groups(found, as_json=as_json)


def save(
    name: Name,
    train_step: Annotated[
        int | None, typer.Option(min=0, max=2**31, help="The last batch trained on.")
    ] = None,
    as_json: AsJson = False,
    address: Address = ADDRESS,
    tls: Tls = False,
    tls_ca: TlsCa = None,
) -> None:
    """Write a checkpoint of a run, while it goes on."""
    with connect(address, tls, tls_ca) as buffer, output.errors.status(Text("saving")):
        saved = buffer.save(name, train_step)
    _print_checkpoint("saved", saved, as_json=as_json)


def resume(
    name: Name,
    replace: Annotated[bool, typer.Option("--replace", help="Discard what the run holds.")] = False,
    weights_path: Annotated[str | None, typer.Option(help="If its weights have moved.")] = None,
    as_json: AsJson = False,
    address: Address = ADDRESS,
    tls: Tls = False,
    tls_ca: TlsCa = None,
) -> None:
    """Rewind a run to a checkpoint."""
    with connect(address, tls, tls_ca) as buffer, output.errors.status(Text("resuming")):
        resumed = buffer.resume(name, replace, weights_path=weights_path)
    _print_checkpoint("resumed from", resumed, as_json=as_json)


def inspect(
    checkpoint: Annotated[Path, typer.Argument(help="A checkpoint's folder.")],
    where: Where = "{}",
    limit: Limit = 50,
    as_json: AsJson = False,
) -> None:
    """Verify a checkpoint and list its groups, with no service running."""
    from rolloutd.cli.held import InCheckpoint

    found = InCheckpoint(checkpoint).find(read_where(where))
    output.print_groups(QueryResult(total=len(found), groups=found[:limit]), as_json=as_json)


def _print_checkpoint(verb: str, checkpoint: Checkpoint, *, as_json: bool) -> None:
    if as_json:
        output.print_json(checkpoint)
    else:
        steps = f"train_step {checkpoint.train_step}, model_step {checkpoint.model_step}"
        print(f"{verb} {checkpoint.path}: {steps}, {checkpoint.groups} groups")


def _render(run: RunStatus) -> Group:
    steps = f"train_step {run.train_step}, model_step {run.model_step}"
    waited = "" if run.waiting_s is None else f" ({run.waiting_s:.0f} s so far)"
    tasks = (_task_line(name, task) for name, task in run.tasks.items())
    limit = [Text(f"The {run.limited_by} held the last steps back most.")] if run.limited_by else []
    headings = ("worker", "state", "slots", "memory", "cache hits", "weights", "error")
    last_errors = (
        f"Last error of {n}: {t.last_error}" for n, t in run.tasks.items() if t.last_error
    )
    history = [run.history_error] if run.history_error else []
    if run.history_lost_rollouts:
        history.append(f"The history has lost {run.history_lost_rollouts} rollouts.")
    undelivered = (
        f"Prompts of {name} that were never delivered: "
        + ", ".join(f"{n} {cause}" for cause, n in task.undelivered_prompts.items())
        for name, task in run.tasks.items()
        if task.undelivered_prompts
    )
    return Group(
        Text(f"Run {run.run} ({run.strategy}): {steps}", style="bold"),
        Text(printable(f"Batch {run.train_step + 1} waits for {run.waiting_for}{waited}.")),
        *limit,
        *tasks,
        output.table(headings, map(_worker_row, run.workers)),
        *(Text(printable(line)) for line in (*undelivered, *last_errors, *history)),
    )


def _task_line(name: str, task: TaskStatus) -> Text:
    epoch = "dataset ended" if task.dataset_ended else f"epoch {task.epoch}"
    held = ", ".join(f"{n} {status}" for status, n in task.counts.items() if n) or "no groups"
    return Text(
        f"Task {name}: {epoch}, {task.drawn_prompts} prompts drawn, "
        f"{task.delivered_groups} groups delivered; holds {held}"
    )


def _worker_row(worker: WorkerStatus) -> tuple[str | None, ...]:
    memory = (
        f"{worker.context_tokens / worker.kv_cache_tokens:.0%}" if worker.kv_cache_tokens else None
    )
    hits = None if worker.cache_hit_rate is None else f"{worker.cache_hit_rate:.0%}"
    load = (f"{worker.requests}/{worker.slots}", memory, hits)
    return (worker.name, worker.state, *load, worker.weights_version, worker.error)
